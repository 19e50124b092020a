"""The printable pages: the reports on a run and on a site, and the statement to sign."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from dp.terms import Terms
from veilfed import SOFTWARE
from veilfed.agreement.account_coverage import mixed_units
from veilfed.agreement.agreement import Agreement, plan_digest
from veilfed.agreement.decisions import Decisions
from veilfed.agreement.files import write_atomically
from veilfed.agreement.home_folder import HomeFolder
from veilfed.audit.findings import Audit, HomeAudit
from veilfed.audit.verification import audit_folder
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.reports import participation, site_report, tables
from veilfed.reports.contribution import contribution_table
from veilfed.reports.description import UNITS, describe_audit, glossary
from veilfed.reports.explanation import Explanation, explain
from veilfed.reports.forecast import Forecast
from veilfed.reports.membership import at_most, best_accuracy, most_found, site_guarantees
from veilfed.reports.tables import TextTable
from veilfed.text import rounded_up

REPORT_FILE = "report.html"
MAX_PURPOSE_LENGTH = 2000
FALSE_ALARMS = (0.001, 0.01, 0.1)
# The page lists this many single releases at most, so that a browser can still open it.
MOST_RELEASES = 4000
# With more sites, only the chart shows epsilon round by round.
MOST_TABULATED = 24
EFFECTS = "The effect of each value of the most important columns, against the average record."


def write_report(
    folder: Path | str,
    roster_digest: str | None = None,
    coordinator: Path | str | None = None,
    opacus: bool = False,
) -> Audit | HomeAudit:
    """Audit a run or a site's home as `audit_folder` does, and write `report.html` there."""
    audit = audit_folder(folder, roster_digest, coordinator, opacus)
    write_atomically(Path(folder) / REPORT_FILE, report_on(audit, Path(folder)))
    return audit


def report_on(audit: Audit | HomeAudit, folder: Path, back: str = "") -> str:
    """`back` is a link to show on the screen."""
    if isinstance(audit, Audit):
        return render_report(audit, _explanation(audit, folder), back)
    found = audit.problems + [problem for run in audit.runs for problem in run.problems]
    problems = dict.fromkeys(map(str, found))
    parts: dict[str, Any] = {}
    if account := audit.account:
        decisions = Decisions.of(account)
        parts = {
            "figures": site_report.budget_figures(account),
            "fallback": site_report.fallback_in_words(audit),
            "warnings": list(filter(None, [mixed_units(HomeFolder(folder), account)])),
            "budget_chart": site_report.budget_chart(account),
            "lifetime": tables.lifetime_table(account),
            "runs": site_report.runs_table(audit, decisions),
            "refusals": site_report.refusals_table(decisions),
            "data_sets": site_report.data_sets_table(decisions),
            "rules": site_report.rules_table(decisions),
        }
    return _page("site.html", audit=audit, problems=list(problems), back=back, **parts)


def _explanation(audit: Audit, folder: Path) -> Explanation | None:
    """A model may be withheld from an auditor, and one that fails the audit is not shown."""
    if audit.agreement.plan.model.name == "additive" and not audit.problems:
        with suppress(VeilfedError):
            return explain(folder)
    return None


def render_report(audit: Audit, explanation: Explanation | None = None, back: str = "") -> str:
    # Imported here, as a statement has no charts and matplotlib takes half a second to load.
    from veilfed.reports import charts

    each = max(2, MOST_RELEASES // len(audit.sites))
    return _render(
        "report.html",
        audit.agreement,
        audit=audit,
        back=back,
        figures=_key_figures(audit),
        description=describe_audit(audit),
        epsilon_chart=charts.epsilon_chart(audit),
        accuracy_chart=charts.accuracy_chart(audit),
        weights_chart=charts.weights_chart(audit),
        importance=explanation and explanation.importance_table(),
        effects_chart=explanation and charts.figure_chart(explanation.plot(), EFFECTS),
        sites=tables.sites_table(audit),
        rounds=tables.round_tables(audit, 11, 8) if len(audit.sites) <= MOST_TABULATED else [],
        lifetime=audit.account and tables.lifetime_table(audit.account),
        membership=_membership_table(audit.agreement.plan, audit.site_terms),
        rule=participation.rule_in_words(audit),
        weights=participation.weights_table(audit),
        contributions=contribution_table(audit),
        setbacks=participation.setbacks_table(audit, 20),
        departures=participation.departures_table(audit),
        releases={n: participation.releases_table(audit, s, each) for n, s in audit.sites.items()},
    )


def write_statement(forecast: Forecast, path: Path | str, purpose: str) -> None:
    """Write the page that a privacy officer signs. An existing file is never replaced."""
    if not purpose.strip() or len(purpose) > MAX_PURPOSE_LENGTH:
        raise VeilfedError(
            f"A statement needs a purpose, of at most {MAX_PURPOSE_LENGTH:,} characters: "
            "say what the model is for."
        )
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise VeilfedError(
            f"A statement is a web page, and {path} would not open as one. End the name with "
            ".html. A browser can print it or save it as PDF."
        )
    if Path(path).exists():
        raise VeilfedError(f"{path} already exists. Choose another name for the statement.")
    page = _render(
        "statement.html",
        forecast.agreement,
        forecast=forecast,
        purpose=purpose,
        description=forecast.description,
        membership=_membership_table(forecast.plan, {site.terms for site in forecast.sites}),
    )
    write_atomically(Path(path), page)


def _key_figures(audit: Audit) -> dict[str, str]:
    plan = audit.agreement.plan
    done = [attempt for attempt in audit.attempts if attempt.outcome == "done"]
    reached = max((s.round for site in audit.sites.values() for s in site.spends), default=0)
    guarantee = "unknown" if audit.faulty else rounded_up(audit.guarantee)
    name = "Epsilon, if deployed" if audit.agreement.simulated else "Guaranteed epsilon"
    figures = {
        name: guarantee if audit.private else "no limit",
        "The plan allows": f"{plan.privacy.epsilon:g}" if audit.private else "no limit",
        "Sites": f"{len(audit.agreement.roster.sites):,}",
        "Rounds": f"{len(done) if audit.attempts else reached:,} of {plan.rounds:,}",
    }
    test = next((attempt.test for attempt in reversed(done) if attempt.test), {})
    if (value := test.get(metric := plan.task.headline)) is not None:
        name = metric.replace("mse", "squared error").replace("_", " ")
        figures[f"Test {name}"] = f"{value:.1%}" if metric == "accuracy" else f"{value:.4g}"
    return figures


def _membership_table(plan: Plan, terms: set[Terms]) -> TextTable | None:
    if not plan.privacy.enabled or not terms:
        return None
    unit = plan.unit
    columns = {"At most": site_guarantees(terms)}
    if fallback := max(each.fallback_guarantee or 0 for each in terms):
        columns[f"At the fallback epsilon of {rounded_up(fallback)}"] = [
            [(fallback, plan.privacy.delta)]
        ]

    def row(label: str, chance: float, bound: Callable[[float, float], float]) -> list[str]:
        return [label, f"{chance:.1%}", *(at_most(bound, sites) for sites in columns.values())]

    rows = [
        row(
            f"{unit.capitalize()}s found, with {alarms:.1%} of the others wrongly flagged",
            alarms,
            partial(most_found, false_alarms=alarms),
        )
        for alarms in FALSE_ALARMS
    ]
    rows.append(row("Right guesses, when in and out are equally likely", 0.5, best_accuracy))
    caption = (
        f"Upper bounds for an attacker who knows every other {unit} and sees all that the "
        "guarantee covers, with each site at its cap. They follow from this plan's Gaussian noise, "
        "which hides more than its epsilon alone promises."
    )
    return TextTable(
        "The best that any attacker can do", ["", "By chance", *columns], rows, caption
    )


def _render(template: str, agreement: Agreement, **values: Any) -> str:
    return _page(
        template,
        agreement=agreement,
        plan=agreement.plan,
        plan_digest=plan_digest(agreement),
        unit=UNITS[agreement.plan.unit],
        glossary=glossary(agreement.plan),
        **values,
    )


def _page(template: str, back: str = "", plan_digest: str = "", **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("veilfed.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template(template).render(
        back=back,
        plan_digest=plan_digest,
        software=SOFTWARE,
        now=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        **values,
    )
    # JSON can carry half of a surrogate pair, and UTF-8 cannot.
    return page.encode(errors="replace").decode()
