"""A federation's sites and runs in words, for a notebook, the terminal and the console alike."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from protocol.roster import StandingRoster
from veilfed.deployment.standing.analyst import Analyst
from veilfed.deployment.standing.messages import RunView, SiteView
from veilfed.display import TextTable
from veilfed.errors import VeilfedError
from veilfed.text import listed

_ANSWERS = {
    "approved": "Approved by {}.",
    "done": "Approved by {}.",
    "pending": "A person has to decide at {}:",
    "refused": "Refused by {}:",
    "withdrawn": "Withdrawn: {}.",
    "unheard": "No answer yet from {}.",
}


def answers_in_words(view: RunView) -> str:
    sites: dict[tuple[str, str], list[str]] = {}
    for site, answer in view.answers.items():
        state, reason = (answer.state, answer.reason) if answer else ("unheard", "")
        sites.setdefault((_ANSWERS[state], reason), []).append(site)
    return " ".join(
        f"{form.format(listed(names))} {why}".strip() for (form, why), names in sites.items()
    )


def progress_in_words(view: RunView) -> str:
    state = "was " * (view.state in ("refused", "cancelled")) + "is " * view.is_open + view.state
    rounds = f", round {view.round} of {view.rounds}" * (view.state == "running")
    answers = answers_in_words(view) * (view.state != "refused")
    reason = view.reason * (view.state != "waiting" or any(view.answers.values()))
    return " ".join(filter(None, [f"Run {view.id} {state}{rounds}.", reason, answers]))


def wait_in_words(analyst: Analyst, view: RunView, show: Callable[[str], None]) -> RunView:
    """Tells each change until the run has ended. Raises if it has ended with nothing."""
    last = ""

    def tell(view: RunView) -> None:
        nonlocal last
        if last != (last := progress_in_words(view)):
            show(last)

    if not (view := analyst.wait(view, tell)).round:
        raise VeilfedError(progress_in_words(view))
    tell(view)
    if absent := {site: view.answers[site] for site in view.answers if site not in view.sites}:
        why = answers_in_words(view.model_copy(update={"answers": absent}))
        logging.getLogger("veilfed.client").warning("This leaves out %s. %s", listed(absent), why)
    return view


def offers_in_words(sites: Mapping[str, SiteView]) -> list[str]:
    """One line for the sites that offer a data set alike."""
    alike: dict[tuple[str, str], list[str]] = {}
    for site, view in sites.items():
        for name, offer in view.offers.items():
            parts = [f"shape {list(offer.shape)}" if offer.shape else listed(offer.columns, 200)]
            parts += [f"{column} has the codes {codes}" for column, codes in offer.codes.items()]
            parts += [f"persons by {offer.id}"] * bool(offer.id)
            parts += [f"a test share of {offer.test_share:g}"] * bool(offer.test_share)
            alike.setdefault((name, "; ".join(parts)), []).append(site)
    return [f"{name} at {listed(names)}: {what}." for (name, what), names in alike.items()]


def run_rows(views: Iterable[RunView]) -> list[dict[str, Any]]:
    shown = (
        "analyst",
        "data",
        "kind",
        "epsilon",
        "submitted",
        "state",
        "round",
        "rounds",
        "purpose",
        "reason",
    )
    return [
        {
            "run": view.id,
            **{key: getattr(view, key) for key in shown},
            "answers": answers_in_words(view),
        }
        for view in views
    ]


def site_rows(sites: Mapping[str, SiteView], roster: StandingRoster) -> list[dict[str, Any]]:
    """One for each site and data set."""
    rows = []
    for site, view in sites.items():
        about = {
            "site": site,
            "connected": view.connected,
            "accepted_roster": view.roster == roster.digest,
        }
        for name in list(view.offers) or [""]:
            offer, left = view.offers.get(name), view.left.get(name)
            rows.append(
                about
                | {"data": name}
                | {
                    key: offer and getattr(offer, key)
                    for key in ("size", "id", "test_share", "columns", "codes")
                }
                | {
                    "epsilon_left": left and left.epsilon,
                    "runs_left": left and left.runs_at_epsilon_1,
                }
            )
    return rows


def sites_table(sites: Mapping[str, SiteView], roster: StandingRoster) -> TextTable:
    rows = []
    for row in site_rows(sites, roster):
        figures = [(row["size"], ","), (row["epsilon_left"], ".2f"), (row["runs_left"], ",")]
        state = "connected" if row["connected"] else "away"
        state += f"; has not accepted roster {roster.number}" * (not row["accepted_roster"])
        shown = ["" if value is None else format(value, form) for value, form in figures]
        rows.append([row["site"], *shown, row["data"] or "none", state])
    headings = ["Site", "Size", "Epsilon left", "Runs left", "Data set", "State"]
    caption = "Runs left counts further runs at epsilon 1. Together, runs cost less than their sum."
    return TextTable("Sites", headings, rows, caption, text_columns=2)
