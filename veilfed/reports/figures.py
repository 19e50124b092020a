"""Figures for a notebook or a paper. They need no pyplot, and no display."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from veilfed.agreement.files import write_atomically

_STYLE: Any = {
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "veilfed",
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
}
_UNDATED: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


class NotebookFigure(Figure):
    def _repr_svg_(self) -> str:
        return rendered(self, "svg").decode()


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """Text that is set within this block is never read as mathematics."""
    with matplotlib.rc_context(_STYLE):
        yield NotebookFigure(figsize=(width, height), layout="constrained")


def rendered(figure: Figure, form: str) -> bytes:
    image = io.BytesIO()
    # A glyph that the font lacks is drawn as a box, which needs no warning besides.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure.savefig(image, format=form, dpi=120, metadata=_UNDATED.get(form))
    return image.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_atomically(path, rendered(figure, path.suffix[1:].lower()))


def draw_calibration(axes: Axes, series: Sequence[Sequence[Mapping[str, float]]]) -> list[Any]:
    """Returns a line for each series. A point may have an interval, as `low` and `high`."""
    lines, top = [], 0.01
    for points in series:
        predicted, observed = (
            [point[key] for point in points] for key in ("predicted", "observed")
        )
        lines += axes.plot(predicted, observed, "o-", markersize=4, linewidth=1, clip_on=False)
        low, high = (
            [each.get(end, each["observed"]) for each in points] for end in ("low", "high")
        )
        axes.vlines(predicted, low, high, color=lines[-1].get_color(), linewidth=1)
        top = max(top, *predicted, *high)
    top = min(1, 1.05 * top)
    axes.plot([0, top], [0, top], ":", color="dimgrey", zorder=1)
    axes.set(xlabel="Predicted risk", ylabel="Observed rate", xlim=(0, top), ylim=(0, top))
    axes.set_box_aspect(1)
    return lines
