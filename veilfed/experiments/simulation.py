"""A whole federation in one process, with the site and coordinator code of a deployment."""

import logging
import secrets
import statistics
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from dp.ledger import Entry
from dp.randomness import Randomness
from protocol.keys import Identity
from protocol.roster import Roster
from veilfed.data.records import Records
from veilfed.experiments.local_link import Handler, LocalLink
from veilfed.experiments.mishaps import Mishaps
from veilfed.experiments.partitions import split_sites
from veilfed.experiments.threads import LearnerPerThread, cores_for_sites
from veilfed.federation.coordinator import Coordinator, Metrics
from veilfed.federation.job import Job
from veilfed.federation.outcome import Outcome, save_outcome
from veilfed.federation.site import Site
from veilfed.federation.site_ledger import Approval
from veilfed.federation.terms import site_terms
from veilfed.models.learner import TorchLearner
from veilfed.models.pinned import pinned_files
from veilfed.plan.loading import PlanSource, load_plan
from veilfed.runs.agreement import Agreement
from veilfed.runs.folder import RunFolder
from veilfed.strategies.learner import Learner

log = logging.getLogger(__name__)

APPROVAL = Approval("simulation", "An experiment on data that its author already holds.")


def simulate(
    plan: PlanSource,
    out: Path | str,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Any = None,
    loss: Any = None,
    data: Any = None,
    test: Any = None,
    on_attempt: Callable[[Entry], None] = lambda entry: None,
) -> dict[str, Any]:
    """Train in simulation, write the run folder `out`, and return its summary.

    `model` is an `nn.Module` to use in place of the plan's, and is left unchanged. `data` is a
    file, a `Dataset` or an (x, y) pair to split, or a list or dict of them with one for each site.
    Without a seed, a random one is drawn and recorded in the run folder.
    """
    folder = RunFolder(Path(out))
    folder.check_unused()
    simulation = Simulation(
        load_plan(plan, overrides), seed=seed, model=model, loss=loss, data=data, test=test
    )
    return simulation.run(folder, on_attempt)


def declared_size(units: int) -> int:
    """A count rounded to two figures, as an operator would declare it."""
    return max(1, int(float(f"{units:.2g}")))


class Simulation:
    """Everything is checked when this is made, so bad input writes nothing."""

    def __init__(
        self,
        plan: PlanSource,
        *,
        seed: int | None = None,
        model: Any = None,
        loss: Any = None,
        data: Any = None,
        test: Any = None,
    ) -> None:
        plan, seed = load_plan(plan), secrets.randbits(48) if seed is None else seed
        self.randomness = Randomness.seeded(seed)
        self.data = split_sites(plan, self.randomness, data, test)
        plan = plan.model_copy(update={"task": self.data.task})
        self.identities = {site: Identity.generate(site) for site in self.data.sites}
        self.coordinator_identity = Identity.generate("coordinator")
        roster = Roster.create(
            self.coordinator_identity.card,
            [identity.card for identity in self.identities.values()],
            {site: declared_size(records.units) for site, records in self.data.sites.items()},
        )
        agreement = Agreement.create(plan, roster, pinned_files(plan), seed)
        self.plan = plan = agreement.plan
        for site in {size: site for site, size in roster.sizes.items()}.values():
            site_terms(plan, roster.sizes, site)
        self._learner = TorchLearner(plan, seed, model, loss)
        for note in self._learner.notes:
            log.warning("%s", note)
        self.job = Job(agreement, cast(Learner, LearnerPerThread(self._learner)))
        self._own_learners = {s: TorchLearner(plan.for_site(s), seed) for s in plan.site_models}
        self._test = self._learner.prepare(self.data.test)
        self._final: np.ndarray | None = None
        self._personal: dict[str, Metrics] = {}

    def run(
        self, folder: RunFolder, on_attempt: Callable[[Entry], None] = lambda entry: None
    ) -> dict[str, Any]:
        with (
            tempfile.TemporaryDirectory(prefix="veilfed-") as scratch,
            cores_for_sites(self._learner, self.job.quorum.cohort) as threads,
        ):
            sites = {name: self.handler(name, Path(scratch), folder) for name in self.data.sites}
            with closing(LocalLink(sites, threads)) as link:
                summary = self.coordinator(folder, on_attempt).run(link)
            summary |= self._results(summary)
        folder.write_summary(summary)
        return summary

    def coordinator(
        self, folder: RunFolder, on_attempt: Callable[[Entry], None] = lambda entry: None
    ) -> Coordinator:
        return Coordinator(
            self.job,
            self.coordinator_identity,
            folder,
            self.randomness.derive("coordinator"),
            evaluate=lambda model: self._metrics(self._learner, model, self._test),
            on_attempt=on_attempt,
        )

    def site(self, name: str, scratch: Path, folder: RunFolder) -> Site:
        """Its own state goes under `scratch`; the run folder gets the coordinator's copy."""
        return Site(
            self.job,
            self.identities[name],
            self.data.sites[name],
            RunFolder(scratch / name),
            self.randomness.derive("site", name),
            approval=APPROVAL,
            on_finish=partial(self._receive, name, folder),
            learner=self._own_learners.get(name),
            pace=self._mishaps(name).pace,
        )

    def handler(self, name: str, scratch: Path, folder: RunFolder) -> Handler:
        handle = self.site(name, scratch, folder).handle
        return self._mishaps(name).afflict(handle, self.job.strategy.allows_partial_work)

    def _mishaps(self, site: str) -> Mishaps:
        stream = self.randomness.derive("mishaps", site)
        return Mishaps(self.plan.simulation, stream, self.job.masked)

    def _receive(self, site: str, folder: RunFolder, outcome: Outcome) -> None:
        self._final, learner = outcome.model, self._own_learners.get(site, self.job.learner)
        if self.job.encrypted or outcome.personal is not None:
            save_outcome(self.job, outcome, folder.site(site), learner)
        if outcome.personal is not None and site in self.data.site_tests:
            records = learner.prepare(self.data.site_tests[site])
            self._personal[site] = self._metrics(learner, outcome.personal, records)

    def _results(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """What only a simulation can know: how the models do on each site's held-out records."""
        learner, model = self._learner, self._final
        assert model is not None
        by_site = {
            site: self._metrics(learner, model, learner.prepare(records))
            for site, records in self.data.site_tests.items()
        }
        personal = {site: self._personal[site] for site in by_site if site in self._personal}
        return {
            "seed": self.job.agreement.seed,
            "test": summary["test"] or self._metrics(learner, model, self._test),
            "site_tests": _across_sites(by_site),
            "personal_tests": _across_sites(personal),
        }

    def _metrics(self, learner: Learner, model: np.ndarray, records: Records) -> Metrics:
        with np.errstate(all="ignore"):
            metrics = self.job.task.metrics(learner.outputs(model, records), records.targets)
        return {name: value for name, value in metrics.items() if np.isfinite(value)}


def _across_sites(by_site: Mapping[str, Metrics]) -> dict[str, Any] | None:
    metric = "mse" if any("mse" in metrics for metrics in by_site.values()) else "accuracy"
    values = [metrics[metric] for metrics in by_site.values() if metric in metrics]
    if not values:
        return None
    return {
        "metric": metric,
        "mean": statistics.fmean(values),
        "worst": max(values) if metric == "mse" else min(values),
        "spread": statistics.pstdev(values),
        "sites": dict(by_site),
    }
