"""A federation whose sites are simulated in this process."""

import hashlib
import json
import operator
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dp.randomness import Randomness
from veilfed.agreement.run_folder import RunFolder
from veilfed.client.federation import Federation, Folder
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.reports.forecast import Forecast
from veilfed.reports.summary import RunResult, Summary
from veilfed.simulation.budget import budget
from veilfed.simulation.partitions import SimulatedData, split_sites
from veilfed.simulation.simulation import simulate
from veilfed.simulation.studies import evaluate
from veilfed.text import listed

SEED_BYTES = 6


def local(
    sites: Any,
    columns: Mapping[str, Any],
    seed: int | None = 0,
    *,
    id: str | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> "LocalFederation":
    """Simulate a federation, to ask it questions from Python. A simulation protects nobody.

    `sites` is a list or dict with a data frame or a file for each site, and `columns` is shaped
    like a plan's [task.columns]. With `id`, the column that names a person, privacy is per person.
    `overrides` are dotted keys for every plan, such as {"privacy.delta": 1e-6}.
    """
    return LocalFederation(sites, columns, seed, id, overrides)


class LocalFederation(Federation):
    """The same question of the same records gives the same answer. Any other gets new noise."""

    def __init__(
        self,
        sites: Any,
        columns: Mapping[str, Any],
        seed: int | None,
        id: str | None,
        overrides: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(columns, id, overrides)
        if not (isinstance(sites, list | tuple | Mapping) and sites):
            raise VeilfedError(
                "Give sites as a list or dict, with a data frame or a file for each."
            )
        self._sites = dict(sites) if isinstance(sites, Mapping) else list(sites)
        try:
            self.seed = secrets.randbits(8 * SEED_BYTES) if seed is None else operator.index(seed)
        except TypeError:
            raise VeilfedError(f"The seed is {seed!r:.40}. Give a whole number, or None.") from None

    def __repr__(self) -> str:
        return f"{len(self._sites)} simulated sites, with the columns {listed(self.columns)}"

    def _run_study(self, plan: Plan, out: Folder) -> Path:
        data = self._split(plan, self._seed_for())
        return simulate(plan, out, seed=self._seed_for(plan, data), data=data).folder

    def _forecast(self, plan: Plan) -> Forecast:
        return budget(plan, data=self._sites)

    def _train(self, plan: Plan, out: Folder) -> Summary:
        """One seed serves the noise and the held-out records, as for any simulated run."""
        seed = self._seed_for(plan)
        return simulate(plan, out, seed=seed, data=self._split(plan, seed))

    def _evaluate(self, plan: Plan, trained: RunFolder, out: Folder) -> RunResult:
        agreement = trained.read_agreement()
        data = self._split(plan, agreement.public_seed)
        # Where the model lies is no part of the question.
        question = plan.with_values("model", weights=None), agreement.public_seed
        seed = self._seed_for(*question, data)
        return evaluate(plan, out, model=trained.path, seed=seed, data=data, test=data.test)

    def _seed_for(self, *question: Plan | SimulatedData | int) -> int:
        """With one noise for two questions, the difference of their answers would have none."""
        parts: list[Any] = [self.seed]
        for part in question:
            if isinstance(part, SimulatedData):
                parts += [r.digest() for r in (*part.sites.values(), *part.site_tests.values())]
            else:
                parts.append(part.model_dump_json() if isinstance(part, Plan) else part)
        return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:SEED_BYTES])

    def _split(self, plan: Plan, seed: int) -> SimulatedData:
        return split_sites(plan, Randomness.seeded(seed), self._sites)
