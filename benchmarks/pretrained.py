"""A pretrained encoder on CIFAR-10: what a run and scoring cost beside the encoder's own forward
pass, and the accuracy over seeds. `language` tunes a language model on a part of IMDB.

`data` holds the folders cifar10 and imdb-part of docs/data-sets.md.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import veilfed
from veilfed.data.records import Records
from veilfed.deployment.loopback import VEILFED
from veilfed.models.assembly import assemble
from veilfed.models.learner import TorchLearner

PLAN = Path(__file__).parents[1] / "examples/cifar10-backbone.toml"
SHAPE = {"task.shape": [3, 32, 32]}


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def plain_pass(model, images, rows=32):
    with torch.no_grad():
        for start in range(0, len(images), rows):
            model(torch.from_numpy(images[start : start + rows]) / 255)


def cost(files, _):
    """The plain pass is timed on 2,048 images, in its best size of batch."""
    model = assemble(veilfed.load_plan(PLAN, SHAPE), 0, None).model.eval()
    images = np.load(files["simulation.data"])["x"][:2048]
    best = min(
        (8, 32, 128), key=lambda rows: seconds(lambda: plain_pass(model, images[:256], rows))
    )
    count = sum(len(np.load(path)["y"]) for path in files.values())
    one_pass = seconds(lambda: plain_pass(model, images, best)) * count / len(images)
    print(f"one pass over {count:,} images: {one_pass:.0f} s", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        command = [*VEILFED, "simulate", PLAN, *(f"--set={k}={v}" for k, v in files.items())]
        for name in ("first", "second"):
            whole = [*command, "--out", Path(scratch, name)]
            took = seconds(
                lambda whole=whole: subprocess.run(whole, check=True, capture_output=True)
            )
            print(f"{name} run: {took:.0f} s, {took / one_pass:.2f} passes", flush=True)


def scoring(files, _):
    """As fixed features and a head, and as one model, which it is when images are augmented."""
    images = np.load(files["simulation.data"])["x"][:100]
    model = assemble(veilfed.load_plan(PLAN, SHAPE), 0, None).model.eval()
    for name, more in {"fixed": {}, "whole": {"training.augment": ["flip"]}}.items():
        learner = TorchLearner(veilfed.load_plan(PLAN, SHAPE | more), 0)
        for count in (1, 9, 20, 100):
            records = Records(images[:count], np.zeros(count, int))
            ours = seconds(lambda r=records, m=learner: m.outputs(m.start(), m.prepare(r)), 3)
            plain = seconds(lambda n=count: plain_pass(model, images[: max(n, 8)], 128), 3)
            print(f"{name} {count:4} records: {ours:.2f} s, {ours / plain:.2f} times plain")


def accuracy(files, seeds):
    for epsilon in (3, 1):
        found = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as out:
                overrides = files | {"privacy.epsilon": epsilon}
                found.append(veilfed.simulate(PLAN, out, seed=seed, overrides=overrides)["test"])
        scores = [100 * each["accuracy"] for each in found]
        print(
            f"epsilon {epsilon}: {np.mean(scores):.2f} ± {np.std(scores, ddof=1):.2f}%", flush=True
        )


def language(files, seeds):
    """The base model's perplexity is the library's own, on the same tokens."""
    folder = Path(files["simulation.data"]).parents[1] / "imdb-part"
    plan = veilfed.load_plan(PLAN.with_name("imdb-next-token.toml"))
    name, length = plan.model.lora.base, plan.task.columns["text"].length
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    texts = list(pd.read_csv(folder / "test.csv")["text"])
    given = tokenizer(texts, truncation=True, max_length=length, padding=True, return_tensors="pt")
    labels = given["input_ids"].masked_fill(given["attention_mask"] == 0, -100)
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(name)(**given, labels=labels).loss
    print(f"base: perplexity {loss.exp():.1f}", flush=True)
    found, data = [], {"data": folder / "train.csv", "test": folder / "test.csv"}
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as out:
            found.append(veilfed.simulate(plan, out, seed=seed, **data)["test"]["perplexity"])
    print(f"tuned: perplexity {np.mean(found):.1f} ± {np.std(found, ddof=1):.1f}")


def main():
    parts = {part.__name__: part for part in (cost, scoring, accuracy, language)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", choices=parts, nargs="+")
    parser.add_argument("--cache", help="keeps the features; `cost` needs it empty")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    folder = options.data.absolute() / "cifar10"
    files = {"simulation.data": folder / "train.npz", "simulation.test": folder / "test.npz"}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["VEILFED_CACHE"] = options.cache or cache
        for part in options.parts:
            parts[part]({key: str(path) for key, path in files.items()}, options.seeds)


if __name__ == "__main__":
    main()
