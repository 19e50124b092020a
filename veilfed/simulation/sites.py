"""The simulated sites of one process: all of a simulation's, or a worker's part of them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from dp.randomness import Randomness
from protocol.keys import Identity
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.site_ledger import Consent
from veilfed.data.records import Records
from veilfed.federation.job import Job
from veilfed.federation.outcome import Outcome
from veilfed.federation.site.site import Site
from veilfed.models.learner import TorchLearner
from veilfed.simulation.dropouts import Mishaps
from veilfed.simulation.local_link import Handler
from veilfed.workloads.studies.workload import CountingLearner
from veilfed.workloads.training.strategies.learner import Learner
from veilfed.workloads.training.threads import LearnerPerThread

APPROVAL = Consent("simulation", "An experiment on data that its author already holds.")


class SiteHost:
    """All follows from the agreement and its seed, so a site does the same wherever it is held."""

    def __init__(self, agreement: Agreement, model: Any = None, loss: Any = None) -> None:
        plan, seed = agreement.plan, agreement.public_seed
        self._randomness = Randomness.seeded(seed)
        self.learner: Any = (
            CountingLearner(plan) if plan.counts else TorchLearner(plan, seed, model, loss)
        )
        self.job = Job(agreement, cast(Learner, LearnerPerThread(cast(TorchLearner, self.learner))))
        self.own_learners = {s: TorchLearner(plan.for_site(s), seed) for s in plan.site_models}

    def site(
        self,
        identity: Identity,
        records: Records,
        scratch: Path,
        on_finish: Callable[[Outcome], None],
    ) -> Site:
        """Its own state goes under `scratch`; the run folder gets the coordinator's copy."""
        name = identity.name
        return Site(
            self.job,
            identity,
            records,
            RunFolder(scratch / name),
            self._randomness.derive("site", name),
            approval=APPROVAL,
            on_finish=on_finish,
            learner=self.own_learners.get(name),
            pace=self._mishaps(name).pace,
        )

    def handler(self, site: Site) -> Handler:
        """The site with the plan's dropouts and stragglers."""
        return self._mishaps(site.name).afflict(site.handle, self.job.strategy.allows_partial_work)

    def _mishaps(self, site: str) -> Mishaps:
        stream = self._randomness.derive("mishaps", site)
        return Mishaps(self.job.plan.simulation, stream, self.job.masked)
