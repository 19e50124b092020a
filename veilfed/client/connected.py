"""A real federation, asked through its coordinator."""

import os
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from veilfed.agreement.request import NO_PURPOSE
from veilfed.agreement.run_folder import RunFolder
from veilfed.client.federation import Federation, Folder
from veilfed.deployment.home import Place
from veilfed.deployment.standing.analyst import Analyst, fitted
from veilfed.deployment.standing.messages import RunView
from veilfed.deployment.standing.overview import run_rows, site_rows, wait_in_words
from veilfed.display import progress_line
from veilfed.errors import one_kind_of_error
from veilfed.plan.plan import Plan
from veilfed.reports.evaluation import Evaluation
from veilfed.reports.forecast import Forecast
from veilfed.reports.study_result import StudyResult
from veilfed.reports.summary import RunResult, Summary
from veilfed.simulation.budget import budget
from veilfed.simulation.folders import check_out, folder_for, new_folder
from veilfed.simulation.studies import for_trained
from veilfed.text import listed
from veilfed.workloads.study_results import read_results

if TYPE_CHECKING:
    from pandas import DataFrame


def connect(
    address: str,
    *,
    roster: Place,
    data: str,
    columns: Mapping[str, Any],
    purpose: str = NO_PURPOSE,
    sites: Sequence[str] = (),
    ask: bool = False,
    gather: float | None = None,
    id: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    proxy: str | None = None,
    home: Place | None = None,
) -> "ConnectedFederation":
    """Ask a standing federation questions about its data set `data`, as its analyst.

    `columns`, `id` and `overrides` are as for `local`. Sites see the `purpose`, and record it. A
    run past the limits of a site's rule is refused, or with `ask` put to a person there. Once
    enough sites have approved, a run waits `gather` seconds for the others' persons.
    """
    analyst = Analyst(address, roster, proxy or os.environ.get("VEILFED_PROXY"), home)
    chosen = [sites] if isinstance(sites, str) else list(sites)
    return ConnectedFederation(analyst, data, columns, id, overrides, purpose, chosen, ask, gather)


class ConnectedFederation(Federation):
    """Each question spends the sites' budgets. `purpose`, `ask` and `gather` may be changed."""

    def __init__(
        self,
        analyst: Analyst,
        data: str,
        columns: Mapping[str, Any],
        id: str | None,
        overrides: Mapping[str, Any] | None,
        purpose: str,
        sites: list[str],
        ask: bool,
        gather: float | None,
    ) -> None:
        weakref.finalize(self, analyst.close)
        super().__init__(columns, id, overrides)
        self._analyst, self._data, self._sites = analyst, data, sites
        self.purpose, self.ask, self.gather = purpose, ask, gather
        analyst.sites()  # a wrong address fails soon, and an unknown name below
        self._names = list(analyst.offers(data, sites))

    def __repr__(self) -> str:
        return f"{self._data} at {listed(self._names)}, with the columns {listed(self.columns)}"

    @one_kind_of_error()
    def sites(self) -> "DataFrame":
        """Who is connected, what each offers, and what each has left."""
        import pandas as pd

        return pd.DataFrame(site_rows(self._analyst.sites(), self._analyst.roster))

    @one_kind_of_error()
    def runs(self) -> "DataFrame":
        """This analyst's runs, the newest first, with who has approved and their progress."""
        import pandas as pd

        return pd.DataFrame(run_rows(self._analyst.runs()))

    @one_kind_of_error()
    def cancel(self, run: str) -> None:
        """What the run has released so far stays charged."""
        self._analyst.cancel(run)

    @one_kind_of_error()
    def result(self, run: str, out: Folder = None) -> RunResult:
        """Of a run that was submitted before, at no further cost. This waits for it to end."""
        view = self._analyst.run(run)
        return result_in(self._collect(view, out, None))

    def _run_study(self, plan: Plan, out: Folder) -> Path:
        return self._run(plan, out)

    def _forecast(self, plan: Plan) -> Forecast:
        offering = self._analyst.offers(self._data, self._sites)
        offers = {site: view.offers[self._data] for site, view in offering.items()}
        return budget(
            fitted(plan, offers), sizes=[offer.size_for(plan) for offer in offers.values()]
        )

    def _train(self, plan: Plan, out: Folder) -> Summary:
        return Summary.read(self._run(plan, out))

    def _evaluate(self, plan: Plan, trained: RunFolder, out: Folder) -> RunResult:
        return result_in(self._run(for_trained(plan, trained.read_agreement()), out))

    def _run(self, plan: Plan, out: Folder) -> Path:
        check_out(out, plan)
        fields = {"purpose": self.purpose, "ask": self.ask, "gather": self.gather}
        request = self._analyst.request(plan, self._data, self._sites, **fields)
        return self._collect(self._analyst.submit(*request), out, plan)

    def _collect(self, view: RunView, out: Folder, plan: Plan | None) -> Path:
        try:
            view = wait_in_words(self._analyst, view, progress_line(None))
        except KeyboardInterrupt:
            print(f"Run {view.id} goes on. Use .result({view.id!r}) or .cancel({view.id!r}).")
            raise
        place = Path(out or new_folder(view.kind))
        with folder_for(place, plan) if plan else nullcontext(RunFolder(place)) as folder:
            self._analyst.fetch(view, folder)
        return folder.path


def result_in(folder: Path) -> RunResult:
    """A run's result, as its kind shows it."""
    stored = RunFolder(folder).read_agreement().plan
    if not stored.study_table:
        return Summary.read(folder)
    results = read_results(folder)
    kind = Evaluation if stored.evaluation else StudyResult if "study" in results else RunResult
    return kind(results, folder)
