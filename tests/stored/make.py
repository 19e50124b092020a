"""Writes what users store, with the release that is installed, as tests/stored/VERSION.tar.xz.

    python tests/stored/make.py

0.1.0.tar.xz is from commit 98b511b. All records are made up.
"""

import contextlib
import datetime
import json
import queue
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from keys import private_keys

import veilfed
from protocol.certificates import self_signed
from protocol.keys import Identity

SITES = ("a", "b", "c")
TASK = """
[task]
label = "ill"
classes = ["no", "yes"]
columns = { age = { range = [20, 90] }, ward = { categories = ["east", "west"] } }
"""
DATA = '[simulation]\ndata = ["a.csv", "b.csv", "c.csv"]\n'
MODEL = '[model]\nname = "linear"\n'
# name: the plan, and the round after which the coordinator stops
DEPLOYED = {
    "finished": (f"rounds = 2{TASK}{MODEL}", None),
    "counted": (f"{TASK}[statistics]\nbins = 3\n", None),
    "halfway": (f"rounds = 4{TASK}id = 'patient'\n[aggregation]\nstrategy = 'scaffold'\n", 2),
    "halfway-shared": (f"rounds = 3{TASK}{MODEL}[privacy]\nnoise = 'shared'\n", 1),
    "halfway-sealed": (f"rounds = 3{TASK}{MODEL}[aggregation]\nprotection = 'masks+he'\n", 1),
    "halfway-count": (f"rounds = 9{TASK}[training]\nbatch_size = 9\n[statistics]\n", 0),
}


def generate(name):
    keys = private_keys(name)
    return Identity(name, *keys, self_signed(keys[2], datetime.timedelta(days=36_500)))


def deploy(name, plan, last_round):
    files = f"{name}.toml", f"{name}.json"
    Path(files[0]).write_text(plan)
    cards = {f"{site}/card.json": 60 for site in SITES}
    digest = veilfed.make_roster(files[0], coordinator="hub/card.json", sites=cards, out=files[1])
    for site in SITES:
        veilfed.approve(*files, digest=digest, purpose="A test", by="officer", home=site)
    if last_round == 0:
        with contextlib.suppress(veilfed.VeilfedError):
            veilfed.run_coordinator(
                *files, out=name, home="hub", listen="127.0.0.1:0", gather=1, wait=1
            )
        return

    def stop(entry):
        if entry["round"] == last_round:
            raise InterruptedError

    addresses = queue.Queue()
    with ThreadPoolExecutor(4) as pool:
        options = {"listen": "127.0.0.1:0", "on_listening": addresses.put, "on_attempt": stop}
        pool.submit(veilfed.run_coordinator, *files, out=name, home="hub", **options)
        options = {"connect": str(addresses.get()), "wait": 3}
        for site in SITES:
            pool.submit(veilfed.run_site, *files, data=f"{site}.csv", home=site, **options)


def main():
    Identity.generate = generate
    veilfed.keygen("hub", budget=None, by="officer", home="hub")
    for seed, site in enumerate(SITES):
        rng = np.random.default_rng(seed)
        ages, wards = rng.integers(20, 90, 60), rng.choice(["east", "west"], 60)
        ill = np.where(ages + rng.normal(0, 9, 60) > 55, "yes", "no")
        # Two spellings of one id are one person in 0.1.0.
        ids = [f"{'pP'[row % 2]}{row // 2}" for row in range(60)]
        table = pd.DataFrame({"age": ages, "ward": wards, "ill": ill, "patient": ids})
        table.to_csv(f"{site}.csv", index=False)
        veilfed.keygen(site, budget=30, by="officer", home=site)
        veilfed.change_account(policy={"units": "mixed"}, reason="A test", by="officer", home=site)
    for name, (plan, last_round) in DEPLOYED.items():
        deploy(name, plan, last_round)
    Path("plan.toml").write_text(f"version = 1\nrounds = 2{TASK}{MODEL}{DATA}")
    veilfed.simulate("plan.toml", "simulated", seed=1)
    weights = 'weights = "simulated/model.safetensors"\n'
    Path("evaluate.toml").write_text(f"{TASK}{MODEL}{weights}{DATA}")
    expected = {
        "statistics": veilfed.statistics("plan.toml", "statistics", seed=1),
        "evaluation": veilfed.evaluate("evaluate.toml", "evaluation", seed=1, by="ward"),
        "counted": veilfed.read_results("counted"),
        "sweep": veilfed.sweep("plan.toml", "sweep", vary={"rounds": [1, 2]}, seeds=1, jobs=1),
        "predictions": veilfed.predict("finished", "a.csv")["probability_yes"].tolist(),
    }
    Path("expected.json").write_text(json.dumps(expected))


def kept(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return None if member.name.endswith(("identity.key", ".lock", ".png", ".svg")) else member


if __name__ == "__main__":
    archive = Path(__file__).absolute().with_name(f"{veilfed.__version__}.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main()
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".", filter=kept)
