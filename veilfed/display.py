"""Tables of text, and results that show themselves at a prompt and in a notebook."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape

from veilfed.text import printable

MAX_UNBROKEN_LABEL = 26
TEXT_WIDTH = 100
# A notebook would otherwise typeset what stands between a user's dollar signs.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


@dataclass(frozen=True)
class TextTable:
    """Rows hold figures, except in the first column and the last `text_columns`."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    caption: str = ""
    text_columns: int = 0

    @classmethod
    def from_records(
        cls, title: str, records: list[dict[str, str]], caption: str = "", text_columns: int = 0
    ) -> "TextTable":
        headings = list(records[0]) if records else []
        return cls(title, headings, [list(r.values()) for r in records], caption, text_columns)

    @property
    def has_short_labels(self) -> bool:
        """Whether the first column can stay unbroken and still leave room for the rest."""
        return all(len(row[0]) <= MAX_UNBROKEN_LABEL for row in self.rows)

    def split(self, width: int) -> list["TextTable"]:
        """Parts that fit `width` with no figure or word broken, each with the first column."""
        needs = [self._least_width(column) + 2 for column in range(len(self.headings))]
        if len(needs) < 3:
            return [self]
        room = width - min(needs[0] - 2, MAX_UNBROKEN_LABEL)
        groups, used = [[0]], 0
        for column in range(1, len(needs)):
            if used and used + needs[column] > room:
                groups, used = [*groups, [0]], 0
            groups[-1].append(column)
            used += needs[column]
        return [
            TextTable(
                self.title if group is groups[0] else f"{self.title}, continued",
                [self.headings[column] for column in group],
                [[row[column] for column in group] for row in self.rows],
                self.caption if group is groups[-1] else "",
                sum(not self.is_figure(column) for column in group[1:]),
            )
            for group in groups
        ]

    def _least_width(self, column: int) -> int:
        cells = [row[column] for row in self.rows]
        if column and not self.is_figure(column):
            cells = [word[:MAX_UNBROKEN_LABEL] for cell in cells for word in cell.split()]
        return max(map(len, [*self.headings[column].split(), *cells]), default=0)

    def is_figure(self, column: int) -> bool:
        return 0 < column < len(self.headings) - self.text_columns


Block = str | TextTable


class Shown:
    """List it before any other base class. A dataclass needs `repr=False`."""

    def _blocks(self) -> Sequence[Block]:
        """Sentences and tables, in order. They may hold any text."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n".join(map(_as_text, self._blocks())).strip("\n").replace("\n\n\n", "\n\n")

    def _repr_html_(self) -> str:
        return f'<div class="{_NO_MATH}">{"".join(map(_as_html, self._blocks()))}</div>'


def _as_text(block: Block) -> str:
    if isinstance(block, str):
        return printable(block)
    lines = []
    for part in block.split(TEXT_WIDTH):
        rows = [list(map(printable, row)) for row in (part.headings, *part.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *filter(None, [printable(part.title)])]
        for row in rows:
            cells = (
                cell.rjust(widths[at]) if part.is_figure(at) else cell.ljust(widths[at])
                for at, cell in enumerate(row)
            )
            lines.append("  ".join(cells).rstrip())
    return "\n".join([*lines, *filter(None, [printable(block.caption)]), ""])


def _as_html(block: Block) -> str:
    if isinstance(block, str):
        return f"<p>{escape(printable(block))}</p>" if block else ""

    def row(tag: str, cells: list[str]) -> str:
        sides = ("right" if block.is_figure(at) else "left" for at in range(len(cells)))
        return "".join(
            f'<{tag} style="text-align: {side}">{escape(printable(cell))}</{tag}>'
            for cell, side in zip(cells, sides, strict=True)
        )

    title = f"<p><b>{escape(printable(block.title))}</b></p>" if block.title else ""
    body = "".join(f"<tr>{row('td', cells)}</tr>" for cells in block.rows)
    head = f"<thead><tr>{row('th', block.headings)}</tr></thead>"
    return f"{title}<table>{head}<tbody>{body}</tbody></table>{_as_html(block.caption)}"


def progress_line(wanted: bool | None) -> Callable[[str], None]:
    """In a notebook, one line that is rewritten. Elsewhere lines on standard error, if wanted."""
    shell = _shell()
    if wanted is False or not (wanted or hasattr(shell, "kernel")):
        return lambda line: None
    if not hasattr(shell, "kernel"):
        return lambda line: print(printable(line), file=sys.stderr)
    notebook = sys.modules["IPython.display"]
    handle = notebook.display({"text/plain": ""}, raw=True, display_id=True)
    return lambda line: handle.update({"text/plain": printable(line)}, raw=True)


@contextmanager
def progress_bar(what: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives what to tell of each finished part. Work that is soon over shows nothing."""
    start = shown = time.monotonic()
    is_terminal, done, line = sys.stderr.isatty(), 0, None
    is_live = is_terminal or hasattr(_shell(), "kernel")

    def advance(count: int) -> None:
        nonlocal done, shown, line
        done, now = done + count, time.monotonic()
        if now - shown < (1 if is_live else 30) and not (line and done == total):
            return
        line = line or (_rewrite_line if is_terminal else progress_line(True))
        bar, left = "#" * (20 * done // total), (now - start) * (total / done - 1)
        line(f"{what} [{bar:20}] {done:,} of {total:,}, {left // 60:.0f}:{left % 60:02.0f} left ")
        shown = now

    try:
        yield advance
    finally:
        if line and is_terminal:
            print(file=sys.stderr)


def _rewrite_line(line: str) -> None:
    print(f"\r{line}", end="", file=sys.stderr, flush=True)


def _shell() -> object:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
