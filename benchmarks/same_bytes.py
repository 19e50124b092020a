"""Digests of seeded simulations in every mode, to compare two checkouts.

    python benchmarks/same_bytes.py > after.json
    PYTHONPATH=OTHER_CHECKOUT python benchmarks/same_bytes.py --against after.json

Training must give the same files, summary and figures on the ledgers. Studies give their estimates.
"""

import argparse
import hashlib
import itertools
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import veilfed

STRATEGIES = (
    "feddaaw-paper fedavg fedprox scaffold fednova fedadam fedyogi qfedavg fedbn fedper fedrep "
    "ditto per-fedavg pfedme fine-tune distillation"
)
LEDGER_FIELDS = ("round", "attempt", "epsilon", "releases", "left", "signals", "quality", "weight")


def cases() -> Iterator[dict]:
    units = ({}, {"task.id": "person"}, {"privacy.unit": "site"})
    modes = itertools.product(("local", "shared"), ("none", "masks", "masks+he"), (True, False))
    for (noise, protection, private), unit in itertools.product(modes, units):
        mode = {"privacy.noise": noise, "aggregation.protection": protection}
        mode |= {"privacy.enabled": private} | unit
        if (noise, protection, private) != ("shared", "none", True):
            yield mode
            yield mode | {"simulation.dropouts": 0.15, "privacy.max_releases": 12}
            if "privacy.unit" not in unit:
                yield mode | {"statistics": {}}
                yield mode | {"evaluation": {"by": "ward"}, "model.weights": "start.safetensors"}
    for strategy in STRATEGIES.split():
        public = {"aggregation.public_data": "table.csv"} if strategy == "distillation" else {}
        yield {"aggregation.strategy": strategy, "simulation.stragglers": 0.1} | public
    for compression in ("sign", "random-k", "top-k", "low-rank"):
        yield {"aggregation.compression": compression, "aggregation.cohort": 4}
    yield from ({"aggregation.bits": 8}, {"aggregation.bits": 16}, {"training.engine": "opacus"})


def numbers(value: object) -> list[float]:
    if isinstance(value, dict | list):
        items = [value[key] for key in sorted(value)] if isinstance(value, dict) else value
        return [number for item in items for number in numbers(item)]
    return [value] if isinstance(value, int | float) else []


def outcome(plan: dict, changes: dict, out: Path) -> str | list[float]:
    summary = veilfed.simulate(plan, out, seed=1, overrides=changes)
    if changes.keys() & {"statistics", "evaluation"}:
        return numbers(veilfed.read_results(out))
    digest = hashlib.sha256(json.dumps(summary, sort_keys=True).encode())
    for path in sorted(out.rglob("*.safetensors")):
        digest.update(path.read_bytes())
    for path in sorted(out.glob("ledgers/*")):
        for entry in map(json.loads, path.read_text().splitlines()):
            if entry["kind"] == "spend":
                digest.update(json.dumps([entry.get(key) for key in LEDGER_FIELDS]).encode())
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", type=Path)
    against = parser.parse_args().against
    logging.disable(logging.WARNING)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(20, 90, 1500), "ward": rng.choice(list("abc"), 1500)})
    table = table.assign(ill=table.age + rng.normal(0, 9, 1500) > 55, person=table.index // 3)
    columns = {"age": {"range": [20, 90]}, "ward": {"categories": list("abc")}}
    tables = {
        "rounds": 4,
        "task": {"label": "ill", "classes": [False, True], "columns": columns},
        "model": {"name": "mlp", "hidden": [8], "norm": True},
        "simulation": {"data": "table.csv", "sites": 5, "partition": "dirichlet"},
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        table.to_csv(folder / "table.csv", index=False)
        plan = veilfed.load_plan(tables).model_copy(update={"folder": folder})
        veilfed.simulate(plan, folder / "start", seed=0)
        (folder / "start/model.safetensors").rename(folder / "start.safetensors")
        found = {json.dumps(c): outcome(plan, c, folder / str(n)) for n, c in enumerate(cases())}
    if against is None:
        print(json.dumps(found))
        return
    other = json.loads(against.read_text())
    trained = [case for case in found if isinstance(found[case], str)]
    differing = [case for case in trained if found[case] != other[case]]
    print(
        f"{len(trained) - len(differing)} of {len(trained)} trainings are the same",
        *differing,
        sep="\n",
    )
    gaps = [
        np.max(np.abs(np.subtract(found[case], other[case])) / np.maximum(np.abs(found[case]), 1))
        for case in found.keys() - trained
    ]
    print(f"{len(gaps)} studies differ by at most {max(gaps):.1e}, relative to 1 or to the figure")


if __name__ == "__main__":
    main()
