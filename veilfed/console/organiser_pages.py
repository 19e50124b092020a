"""The organiser's view of the sites and the queue. An analyst's home shows that analyst's runs."""

from typing import Any

from flask import Blueprint, g, render_template

from veilfed.console.forms import done
from veilfed.deployment.rosters import spoken
from veilfed.deployment.standing.analyst import Analyst
from veilfed.deployment.standing.overview import answers_in_words, sites_table

MENU = {"first": "Sites and queue"}


def add_to(pages: Blueprint) -> None:
    @pages.get("/")
    def first() -> str:
        with Analyst(home=g.home.path) as analyst:
            sites, runs, roster = analyst.sites(), analyst.runs(), analyst.roster
        return render_template(
            "federation.html",
            roster=roster,
            digest=spoken(roster.digest),
            sites=sites_table(sites, roster),
            runs=runs,
            answers=answers_in_words,
        )

    @pages.post("/runs/<run>/cancel")
    def cancel(run: str) -> Any:
        with Analyst(home=g.home.path) as analyst:
            return done(f"Run {analyst.cancel(run).id} is cancelled.")
