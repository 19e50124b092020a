"""The four heart-disease hospitals as processes over gRPC, with default settings.

    python benchmarks/hospitals.py data [--runs 5]

Each run holds out another fifth of each hospital, as the coordinator's test file.
"""

import argparse
import statistics
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from round_latency import timed_run

import veilfed
from veilfed.deployment.loopback import COORDINATOR, Loopback

SIZES = {"cleveland": 240, "hungarian": 240, "switzerland": 100, "va": 160}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    plan = tomllib.loads((Path(__file__).parents[1] / "examples/heart.toml").read_text())
    del plan["simulation"]
    accuracies = []
    for seed in range(options.runs):
        with (
            tempfile.TemporaryDirectory() as folder,
            Loopback(Path(folder), SIZES, plan) as parties,
        ):
            held_out = []
            for site in SIZES:
                path = options.data / "heart-disease" / f"processed.{site}.data"
                lines = np.random.default_rng(seed).permutation(path.read_text().splitlines())
                held_out += list(lines[: len(lines) // 5])
                parties.data(site).write_text("\n".join(lines[len(lines) // 5 :]))
            parties.data("test").write_text("\n".join(held_out))
            summary, ends, _ = timed_run(parties, test=parties.data("test"))
            audit = veilfed.audit_folder(parties.run(COORDINATOR).path)
            homes = [veilfed.audit_folder(parties.home(site).path).verdict for site in SIZES]
            runs = [veilfed.status(parties.home(site).path)["runs"][0] for site in SIZES]
        accuracies.append(100 * summary["test"]["accuracy"])
        engines = {engine for site in audit.sites.values() for engine in site.engines}
        print(
            f"{accuracies[-1]:.1f}%, {audit.verdict}, homes {set(homes)}, engines {engines}, "
            f"{ends[-1]:.1f} s, {sum(run['overruns'] for run in runs)} overruns"
        )
    print(f"{statistics.mean(accuracies):.1f} ± {statistics.stdev(accuracies):.1f}%")


if __name__ == "__main__":
    main()
