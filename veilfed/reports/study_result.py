"""What a built-in study has found: in a notebook, as a table, as a figure and as a file."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from veilfed.agreement.files import write_atomically
from veilfed.display import Block, Shown, TextTable
from veilfed.errors import VeilfedError, one_kind_of_error
from veilfed.reports.estimates import closing_lines
from veilfed.reports.study_tables import as_csv, as_latex, headings, outcome_of_test, readable_table
from veilfed.reports.summary import RunResult
from veilfed.text import listed
from veilfed.workloads.study_results import read_results

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


def read_study(run: Path | str) -> "StudyResult":
    """The result of a built-in study, from the coordinator's folder or a site's, at no cost."""
    return StudyResult(read_results(run), run)


class StudyResult(Shown, RunResult):
    """As a dict, it is what `read_results` gives."""

    def __init__(self, results: Any, folder: Path | str) -> None:
        if "study" not in results:
            raise VeilfedError(
                f"{folder} holds no built-in study, so there is no table or plot of it. Read it "
                "with `veilfed study` alone, or with read_results."
            )
        super().__init__(results, folder)

    @property
    def declined(self) -> str | None:
        """Why there are no figures, if there are none."""
        return self["result"]["declined"]

    @property
    def notes(self) -> list[str]:
        return self["result"]["notes"]

    @property
    def test(self) -> dict[str, Any] | None:
        """The `statistic`, `degrees` and `p` of a cross-table's test, or of the log-rank test."""
        return self["result"].get("test")

    @property
    def table(self) -> "DataFrame":
        """A figure that is withheld is NaN. A study that declined has no rows."""
        import pandas as pd

        rows = self["result"]["table"]
        table = pd.DataFrame(rows, columns=headings(self["name"], rows), dtype=object)
        labels = ("term", "column", "category", "statistic", "group", "row")
        table = table.astype({key: float for key in table if key not in labels})
        return table.set_index("term") if "term" in table else table

    def plot(self) -> "Figure":
        """A forest plot, survival curves with bands, or the figures with their intervals."""
        from veilfed.reports.study_plots import study_plot

        return study_plot(self["study"], self._with_figures())

    def to_csv(self, path: Path | str | None = None) -> str:
        """Every figure, unrounded. With a path, it is also written there."""
        return _written(as_csv(self["name"], self._with_figures()["table"]), path)

    def to_latex(self, path: Path | str | None = None) -> str:
        """The table as it is shown, with its notes. With a path, it is also written there."""
        return _written(as_latex(self.readable(), self.sentences() + closing_lines(self)), path)

    def readable(self) -> TextTable:
        return readable_table(self["study"], self._with_figures())

    def sentences(self) -> list[str]:
        """What goes under the table."""
        if self.declined:
            return [f"No figures. {self.declined}"]
        sentences = [outcome_of_test(self.test)] if self.test else []
        if where := self["study"]["where"]:
            sentences.append(f"Of the rows where {where}.")
        if ranges := [
            f"{n} {low:.10g} to {high:.10g}" for n, (low, high) in self["ranges"].items()
        ]:
            sentences.append(
                f"A number outside its range counted as the nearest limit: {listed(ranges, 12)}."
            )
        covered = "sampling" if self["epsilon"] is None else "sampling and noise together"
        return [*sentences, f"Brackets hold 95% intervals for {covered}.", *self.notes]

    def _blocks(self) -> list[Block]:
        tables = [] if self.declined else [self.readable()]
        folder = f"Results are in {self._last_place()}"
        return [*tables, *self.sentences(), *closing_lines(self), folder]

    def _with_figures(self) -> dict[str, Any]:
        if self.declined:
            raise VeilfedError(f"This study has no figures. {self.declined}")
        return self["result"]


@one_kind_of_error()
def _written(text: str, path: Path | str | None) -> str:
    if path is not None:
        write_atomically(Path(path), text.encode())
    return text
