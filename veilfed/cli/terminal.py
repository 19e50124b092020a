"""The terminal: results on standard output, and a run's progress and all else on standard error."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from veilfed.errors import VeilfedError

console = Console(highlight=False, soft_wrap=True)
errors = Console(stderr=True, highlight=False, soft_wrap=True)


def text(value: object, style: str = "") -> Text:
    """Users' text, with no markup read and no control character obeyed."""
    shown = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))
    return Text("".join(shown), style=style)


def progress_of(rounds: int) -> Callable[[Mapping[str, Any]], None]:
    from veilfed.reports.summary import Progress

    return Progress(rounds, lambda line: errors.print(text(line, "dim")))


def show_summary(summary: Mapping[str, Any], folder: Path) -> None:
    from veilfed.reports.summary import summary_lines

    console.print(text("\n".join(summary_lines(summary, folder))))


def check_plot_file(path: Path | None) -> None:
    """Before the work that is to be plotted."""
    if path is None:
        return
    if path.suffix.lower() not in (".svg", ".pdf", ".png"):
        raise VeilfedError(f"{path} names no kind of picture. End it with .svg, .pdf or .png.")
    check_new(path, "plot")


def check_new(path: Path | None, content: str) -> None:
    if path is not None and path.exists():
        raise VeilfedError(f"{path} already exists. Choose a new name for the {content}.")


def write_or_print(content: str, path: Path | None) -> None:
    """A file of our own is UTF-8, whatever a shell would make of redirected output."""
    if path is None:
        sys.stdout.write(content)
    else:
        from veilfed.agreement.files import write_atomically

        write_atomically(path, content)


def write_plot(result: Any, path: Path | None) -> None:
    if path is not None:
        from veilfed.reports.figures import save

        path.parent.mkdir(parents=True, exist_ok=True)
        save(result.plot(), path)
        errors.print(text(f"Wrote {path}"))
