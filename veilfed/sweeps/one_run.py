"""One run of a sweep, as a worker does it."""

import io
import json
import tempfile
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dp.ledger import Entry
from dp.randomness import Randomness
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.records import join_records
from veilfed.plan.plan import Plan
from veilfed.simulation.partitions import SimulatedData, split_sites
from veilfed.simulation.simulation import Simulation
from veilfed.sweeps.grid import Run


@dataclass(frozen=True)
class Given:
    """What a call from Python gives in place of the plan's own."""

    data: Any = None
    test: Any = None
    model: Any = None
    loss: Any = None

    @property
    def has_code(self) -> bool:
        return self.model is not None or self.loss is not None

    def __bool__(self) -> bool:
        return self.has_code or self.data is not None or self.test is not None

    def split(self, plan: Plan, seed: int) -> SimulatedData:
        return split_sites(plan, Randomness.seeded(seed), self.data, self.test)


def do_run(run: Run, folder: Path, given: Given) -> tuple[dict[str, Any], bytes]:
    """The figures, and the run folder as a zip file: a worker may have another disk."""
    plan = Plan.model_validate(json.loads(run.plan_json) | {"folder": folder})
    data = given.split(plan, run.seed)
    if run.baseline:
        plan, data = _one_site(plan, data, run.site)
    curve: list[dict[str, float]] = []

    def note(entry: Entry) -> None:
        if entry.get("test"):
            curve.append({"round": entry["round"], **entry["test"]})

    packed = io.BytesIO()
    with tempfile.TemporaryDirectory(prefix="veilfed-") as scratch:
        simulation = Simulation(plan, seed=run.seed, data=data, model=given.model, loss=given.loss)
        summary = simulation.run(RunFolder(Path(scratch)), note)
        with zipfile.ZipFile(packed, "w") as archive:
            for path in Path(scratch).rglob("*"):
                archive.write(path, path.relative_to(scratch))
    return _figures(summary) | {"curve": curve}, packed.getvalue()


def _one_site(plan: Plan, data: SimulatedData, site: int | None) -> tuple[Plan, SimulatedData]:
    if site is not None:
        # A partition by column can find fewer sites under another seed.
        name = list(data.sites)[site % len(data.sites)]
        own = {name: data.site_tests[name]} if name in data.site_tests else {}
        return plan, replace(data, sites={name: data.sites[name]}, site_tests=own)
    if "batch_size" in plan.training.model_fields_set:
        # A step over the pool sees as many records as the sites' steps together.
        plan = plan.with_values("training", batch_size=plan.training.batch_size * len(data.sites))
    return plan, replace(data, sites={"pooled": join_records(list(data.sites.values()))})


def _figures(summary: dict[str, Any]) -> dict[str, Any]:
    metrics = dict(summary["test"])
    for prefix, key in (("site", "site_tests"), ("personal", "personal_tests")):
        if across := summary[key]:
            metrics |= {f"{prefix}_{of}_{across['metric']}": across[of] for of in ("mean", "worst")}
    epsilons = [
        site["epsilon"] for site in summary["sites"].values() if site["epsilon"] is not None
    ]
    return {
        "metrics": metrics,
        "epsilon": max(epsilons, default=None),
        "ended_early": summary["status"] != "finished",
        "calibration": summary.get("calibration", []),
    }
