"""What every page that changes something does."""

from typing import Any

from flask import g, redirect, request, url_for

from veilfed.deployment.home import MAX_NOTE_LENGTH
from veilfed.errors import VeilfedError


def done(message: str, page: str = "first") -> Any:
    """Reloading the next page then repeats nothing."""
    g.visit.message = message
    return redirect(url_for(f"pages.{page}"), 303)


def reason() -> str:
    text = " ".join(request.form.get("reason", "").split())
    if not 0 < len(text) <= MAX_NOTE_LENGTH:
        raise VeilfedError(f"Give a reason, of at most {MAX_NOTE_LENGTH:,} characters.")
    return text
