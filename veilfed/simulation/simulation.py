"""A whole simulated federation, with the site and coordinator code of a deployment."""

import logging
import operator
import secrets
import statistics
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from dp.ledger import Entry
from dp.randomness import Randomness
from protocol.keys import Identity
from protocol.roster import Roster
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.pinned_files import pinned_files
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.tasks import task_for
from veilfed.display import progress_line
from veilfed.errors import VeilfedError
from veilfed.federation.coordinator.coordinator import Coordinator
from veilfed.federation.job import job_for
from veilfed.federation.site.site import Site
from veilfed.federation.steps import Handler
from veilfed.plan.loading import PlanSource, load_plan
from veilfed.plan.model import for_module
from veilfed.plan.task import is_error
from veilfed.reports.summary import Progress, Summary
from veilfed.simulation import advice
from veilfed.simulation.cluster import open_workers
from veilfed.simulation.folders import check_out, folder_for
from veilfed.simulation.local_link import LocalLink
from veilfed.simulation.partitions import SimulatedData, counted_data, split_sites
from veilfed.simulation.simulated_link import SimulatedLink
from veilfed.simulation.sites import handler_for, simulated_site
from veilfed.simulation.worker_link import WorkerLink
from veilfed.workloads.base import Metrics, Outcome, State
from veilfed.workloads.registry import terms_of

log = logging.getLogger(__name__)


def simulate(
    plan: PlanSource,
    out: Path | str | None = None,
    *,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Any = None,
    loss: Any = None,
    data: Any = None,
    test: Any = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    on_attempt: Callable[[Entry], None] = lambda entry: None,
    progress: bool | None = None,
) -> Summary:
    """Train in simulation, write the run folder `out`, and return its summary.

    `out` is by default a new folder under `runs`. An earlier simulation in it is moved aside.
    `progress` is by default shown in a notebook only.

    `model` is an `nn.Module` to use in place of the plan's, and is left unchanged. `data` is a
    file, a `Dataset` or an (x, y) pair to split, or a list or dict of them with one for each site.
    Without a seed, a random one is drawn and recorded in the run folder. With `jobs`, or the
    address of a Dask `scheduler`, the sites are spread over worker processes.
    """
    loaded = load_plan(plan, overrides)
    check_out(out, loaded)
    simulation = Simulation(loaded, seed=seed, model=model, loss=loss, data=data, test=test)
    show = Progress(
        simulation.plan.rounds, progress_line(False if loaded.study_table else progress)
    )

    def note(entry: Entry) -> None:
        show(entry)
        on_attempt(entry)

    with folder_for(out, loaded) as folder:
        return simulation.run_with_advice(folder, note, jobs, scheduler)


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
        plan = load_plan(plan)
        seed = secrets.randbits(48) if seed is None else operator.index(seed)
        self._idle_keys = advice.idle_keys(plan)
        self.randomness = Randomness.seeded(seed)
        ready = isinstance(data, SimulatedData)
        self.data = data if ready else split_sites(plan, self.randomness, data, test)
        if plan.study_table:
            self.data = counted_data(plan, self.data, has_test=test is not None)
        plan = plan.with_values("task", shape=self.data.task.shape)
        if model is not None and (plan.evaluation or not plan.study_table):
            plan = plan.model_copy(update={"model": for_module(plan.model)})
        self.identities = {site: Identity.generate(site) for site in self.data.sites}
        speeds = plan.simulation.speeds or []
        if len(speeds) not in (0, len(self.identities)):
            raise VeilfedError(
                f"simulation.speeds lists {len(speeds)} speeds for {len(self.identities)} sites."
            )
        self.speeds = dict(zip(self.identities, speeds, strict=False))
        self.coordinator_identity = Identity.generate("coordinator")
        roster = Roster.create(
            self.coordinator_identity.card,
            [identity.card for identity in self.identities.values()],
            {site: declared_size(records.units) for site, records in self.data.sites.items()},
        )
        agreement = Agreement.create(plan, roster, pinned_files(plan), seed)
        self.plan = plan = agreement.plan
        terms_of(agreement).distinct_sites()
        self.job = job_for(agreement, model, loss)
        self._has_objects = model is not None or loss is not None
        self._task = task_for(plan.task)
        self.final: State = {}
        self._personal: dict[str, Metrics] = {}

    @cached_property
    def _outputs(self) -> Callable[[State], np.ndarray] | None:
        """Not made until a run needs it: the test records' features can take minutes."""
        return None if self.plan.study_table else self.job.workload.predictor(self.data.test)

    @cached_property
    def _own_metric(self) -> Callable[[State], Metrics]:
        return self.job.workload.own_metric(self.data.test)

    def run_with_advice(
        self,
        folder: RunFolder,
        on_attempt: Callable[[Entry], None],
        jobs: int | None,
        scheduler: str | None,
    ) -> Summary:
        """For a run that the user asked for, and not one of a sweep's or an attack's many."""
        for warning in (*self._idle_keys, *advice.before_training(self.job.terms)):
            log.warning("%s", warning)
        summary = self.run(folder, on_attempt, jobs, scheduler)
        for warning in advice.after_training(self.job.terms, summary):
            log.warning("%s", warning)
        return Summary(summary, folder.path)

    def run(
        self,
        folder: RunFolder,
        on_attempt: Callable[[Entry], None] = lambda entry: None,
        jobs: int | None = None,
        scheduler: str | None = None,
    ) -> dict[str, Any]:
        with self.job.workload.side_by_side() as threads, ExitStack() as stack:
            link: SimulatedLink
            if jobs is None and scheduler is None:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="veilfed-")))
                sites = {name: self.handler(name, scratch, folder) for name in self.data.sites}
                link = stack.enter_context(closing(LocalLink(sites, threads)))
            else:
                if self._has_objects:
                    raise VeilfedError(
                        "Workers build their own model and loss. Name them in the plan, with "
                        "model.factory and model.loss, or simulate in this process."
                    )
                workers = stack.enter_context(closing(open_workers(jobs, scheduler)))
                link = WorkerLink(workers, self.job.agreement, partial(self._receive, folder))
                stack.enter_context(closing(link)).place(self.identities, self.data.sites)
            link.set_speeds(self.speeds)
            return self.coordinator(folder, on_attempt).run(link, self._results)

    def coordinator(
        self, folder: RunFolder, on_attempt: Callable[[Entry], None] = lambda entry: None
    ) -> Coordinator:
        return Coordinator(
            self.job,
            self.coordinator_identity,
            folder,
            self.randomness.derive("coordinator"),
            evaluate=self._test if self._outputs else None,
            on_attempt=on_attempt,
        )

    def site(self, name: str, scratch: Path, folder: RunFolder) -> Site:
        on_finish = partial(self._receive, folder, name)
        return simulated_site(
            self.job, self.identities[name], self.data.sites[name], scratch, on_finish
        )

    def handler(self, name: str, scratch: Path, folder: RunFolder) -> Handler:
        return handler_for(self.job, self.site(name, scratch, folder))

    def _receive(self, folder: RunFolder, site: str, outcome: Outcome) -> None:
        self.final, workload = outcome.state, self.job.workload
        if outcome.personal is not None or not self.job.terms.coordinator_sees_sums:
            folder.site(site).path.mkdir(parents=True, exist_ok=True)
            workload.save(outcome, folder.site(site), site)
        if outcome.personal is not None and site in self.data.site_tests:
            self._personal[site] = workload.tester(self.data.site_tests[site], site)(
                outcome.state | {"model": outcome.personal}
            )

    def _test(self, state: State) -> Metrics:
        assert self._outputs
        metrics = self._task.finite_metrics(self._outputs(state), self.data.test.targets)
        return metrics | self._own_metric(state)

    def _calibration(self) -> list[dict[str, float]]:
        if not (self._outputs and self.final and self.plan.task.classes) or self.plan.task.is_dense:
            return []
        with np.errstate(all="ignore"):
            return self._task.calibration(self._outputs(self.final), self.data.test.targets)

    def _results(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """What only a simulation can know: how the models do on each site's held-out records."""
        by_site = {
            site: self.job.workload.tester(records)(self.final)
            for site, records in self.data.site_tests.items()
        }
        personal = {site: self._personal[site] for site in by_site if site in self._personal}
        return {
            "seed": self.job.agreement.seed,
            "test": summary["test"] or (self._test(self.final) if self._outputs else {}),
            "decision_threshold": self.plan.task.yes_from,
            "outcome": self.plan.task.outcome,
            "calibration": self._calibration(),
            "site_tests": _across_sites(by_site, self.plan.task.headline),
            "personal_tests": _across_sites(personal, self.plan.task.headline),
        }


def _across_sites(by_site: Mapping[str, Metrics], metric: str) -> dict[str, Any] | None:
    values = [metrics[metric] for metrics in by_site.values() if metric in metrics]
    if not values:
        return None
    return {
        "metric": metric,
        "mean": statistics.fmean(values),
        "worst": max(values) if is_error(metric) else min(values),
        "spread": statistics.pstdev(values),
        "sites": dict(by_site),
    }
