"""Text from a peer, made fit for a log or a ledger."""

MAX_LENGTH = 300


def one_line(text: str) -> str:
    """Short and printable, so that it cannot pass for a line of our own."""
    return printable(text[:MAX_LENGTH])


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)
