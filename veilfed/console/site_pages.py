"""A privacy officer's pages: requests, rules, the budget, and reports."""

import re
from datetime import UTC, datetime
from typing import Any

from flask import Blueprint, abort, g, render_template, request, url_for

from veilfed.agreement.offer import KINDS
from veilfed.agreement.rule import Rule
from veilfed.audit.verification import audit_folder
from veilfed.console.forms import done, reason
from veilfed.deployment.account import withdraw
from veilfed.deployment.rosters import spoken
from veilfed.deployment.standing import data_sets, inbox
from veilfed.deployment.standing.membership import RosterChange, accepted_roster, offered_roster
from veilfed.deployment.standing.rules import allow, revoke, usual_end
from veilfed.errors import VeilfedError
from veilfed.reports import site_report, tables
from veilfed.reports.description import describe, glossary
from veilfed.reports.pages import report_on

MENU = {
    "first": "Requests",
    "rules": "Rules",
    "budget": "Budget",
    "runs": "Runs",
    "report": "Site report",
}
_RULE_FIELDS = ("epsilon", "total", "until", "delta", "protection", "parameters")


def add_to(pages: Blueprint) -> None:
    for add in (_add_requests, _add_rules, _add_records):
        add(pages)


def _add_requests(pages: Blueprint) -> None:
    @pages.get("/")
    def first() -> str:
        decisions, stale = g.home.decisions(), {}
        for name, data_set in decisions.data_sets.items():
            if (last := data_sets.last_reading(data_sets.folder_of(g.home, data_set)))["error"]:
                stale[name] = f"{datetime.fromtimestamp(last['time'], UTC):%Y-%m-%d %H:%M} UTC"
        try:
            change = offered_roster(g.home, decisions) and RosterChange.proposed(g.home, None)
            problem = ""
        except inbox.FAULTS as error:
            change, problem = None, f"The coordinator's new roster cannot be accepted. {error}"
        return render_template(
            "requests.html",
            waiting=inbox.waiting(g.home, decisions),
            held=decisions.open_requests(),
            change=change,
            problem=problem,
            digest=change and spoken(change.new.digest),
            stale=stale,
            figures=site_report.budget_figures(decisions.balance),
            when=site_report.when,
        )

    # A run goes by its whole digest here, so that no other can take its place meanwhile.
    @pages.get("/requests/<digest>")
    def show_request(digest: str) -> str:
        incoming, decisions = inbox.find_waiting(g.home, digest), g.home.decisions()
        try:
            review = incoming.examine(decisions)
            cost = incoming.cost_in_words(decisions, review)
            description = describe(review.run_terms, [review.terms])
        except inbox.FAULTS:  # it cannot be approved as things stand, and the page says why
            cost, description = {}, None
        return render_template(
            "request.html",
            digest=incoming.agreement.digest,
            facts=incoming.in_words(),
            why=incoming.why_it_waits(decisions),
            cost=cost,
            description=description,
            glossary=glossary(incoming.agreement.plan),
        )

    @pages.post("/requests/<digest>/approve")
    def approve(digest: str) -> Any:
        inbox.find_waiting(g.home, digest).approve(g.visit.name)
        return done(f"You have approved run {digest[:16]}.")

    @pages.post("/requests/<digest>/refuse")
    def refuse(digest: str) -> Any:
        inbox.find_waiting(g.home, digest).refuse(reason(), g.visit.name)
        return done(f"You have refused run {digest[:16]}. It costs nothing.")

    @pages.post("/runs/<digest>/withdraw")
    def leave(digest: str) -> Any:
        charged = withdraw(digest, reason=reason(), by=g.visit.name, home=g.home.path)
        cost = "What it has released stays charged." if charged else "It costs nothing."
        return done(f"This site has left run {digest[:16]}. {cost}")

    @pages.post("/rosters/<digest>")
    def decide_on_roster(digest: str) -> Any:
        if (change := RosterChange.proposed(g.home, None)).new.digest != digest:
            raise VeilfedError("Another roster has come meanwhile. Read that one first.")
        if request.form.get("decision") != "accept":
            change.decline(g.visit.name)
            return done(f"You have declined roster {change.new.number}.")
        change.accept(request.form.get("digest") or None, g.visit.name)
        return done(f"You have accepted roster {change.new.number}.")


def _add_rules(pages: Blueprint) -> None:
    def page(form: dict[str, Any], problem: str = "") -> str:
        decisions = g.home.decisions()
        roster = accepted_roster(g.home, decisions)
        usual = {
            name: field.default
            for name, field in Rule.model_fields.items()
            if not field.is_required()
        }
        blank = dict.fromkeys(("analyst", "data", "reason", "replaces"), "")
        return render_template(
            "rules.html",
            decisions=decisions,
            analysts=list(roster.analysts) if roster else [],
            offered=site_report.data_sets_table(decisions),
            kinds=KINDS,
            form=blank | usual | {"epsilon": 1, "total": 10, "until": usual_end()} | form,
            problem=problem,
        )

    @pages.get("/rules")
    def rules() -> str:
        if (signed := g.home.decisions().rules.get(request.args.get("edit", type=int))) is None:
            return page({})
        return page(signed.rule.model_dump() | {"replaces": signed.number})

    @pages.post("/rules")
    def sign_rule() -> Any:
        form = request.form
        limits: dict[str, Any] = {name: form.get(name, "") for name in _RULE_FIELDS}
        limits |= {"kinds": form.getlist("kinds"), "shared_noise": "shared_noise" in form}
        try:
            if not limits["kinds"]:
                raise VeilfedError("Choose at least one kind of run.")
            number = allow(
                form.get("analyst", ""),
                data=form.get("data", ""),
                reason=reason(),
                replaces=form.get("replaces", type=int),
                by=g.visit.name,
                home=g.home.path,
                **limits,
            )
        except VeilfedError as error:  # what was typed stays on the page
            return page(form.to_dict() | limits, str(error)), 400
        return done(f"You have signed rule {number}.", "rules")

    @pages.post("/rules/<int:number>/revoke")
    def end_rule(number: int) -> Any:
        revoke(number, reason=reason(), by=g.visit.name, home=g.home.path)
        return done(f"Rule {number} has ended. Runs that it approved before go on.", "rules")


def _add_records(pages: Blueprint) -> None:
    @pages.get("/budget")
    def budget() -> str:
        account = g.home.checked_balance()
        return render_template(
            "budget.html",
            figures=site_report.budget_figures(account),
            budget_chart=site_report.budget_chart(account),
            lifetime=tables.lifetime_table(account),
            history=tables.history_table(account),
        )

    @pages.get("/runs")
    def runs() -> str:
        decisions = g.home.decisions()
        return render_template(
            "runs.html",
            decisions=decisions,
            refusals=site_report.refusals_table(decisions),
            state=site_report.state_in_words,
            when=site_report.when,
        )

    @pages.get("/runs/<run>")
    def run_report(run: str) -> str:
        if not re.fullmatch("[0-9a-f]{16}", run):
            abort(404)
        folder = g.home.run(run).path
        return report_on(audit_folder(folder), folder, url_for("pages.runs"))

    @pages.get("/report")
    def report() -> str:
        return report_on(audit_folder(g.home.path), g.home.path, url_for("pages.first"))
