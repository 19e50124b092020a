"""The terminal: results on standard output, everything else on standard error."""

from rich.console import Console
from rich.text import Text

console = Console(highlight=False, soft_wrap=True)
errors = Console(stderr=True, highlight=False, soft_wrap=True)


def text(value: object, style: str = "") -> Text:
    """Users' text, with no markup read and no control character obeyed."""
    shown = (c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))
    return Text("".join(shown), style=style)
