"""What a site's own report says: every run, who asked and why, and what is left."""

from datetime import datetime
from typing import TYPE_CHECKING

from dp.account import Balance
from dp.ledger import Entry
from veilfed.agreement.decisions import Decisions
from veilfed.audit.findings import HomeAudit
from veilfed.display import TextTable
from veilfed.text import listed, rounded_up

if TYPE_CHECKING:
    from veilfed.reports.charts import Chart

_CHANGES_THE_BALANCE = ("open", "budget", "approval", "close", "withdrawal")
MOST_POINTS = 300


def when(entry: Entry) -> str:
    return entry["time"][:16].replace("T", " ")


def budget_figures(account: Balance) -> dict[str, str]:
    return {
        "Lifetime epsilon": f"{account.budget.epsilon:g}",
        "Spent or reserved": rounded_up(account.spent().epsilon),
        "Further runs at epsilon 1": f"{account.room(1):,}",
        "Or at epsilon 3": f"{account.room(3):,}",
    }


def fallback_in_words(audit: HomeAudit) -> str:
    assert audit.account
    if audit.fallback is None:
        return "A ledger is faulty or missing, so the cost of a failure of shared noise is unknown."
    if audit.fallback == audit.account.spent():
        lost = " Runs that were lost before the account was recovered cannot be checked for that."
        return (
            "This figure would be no higher if other sites failed to add their share of any noise."
            + lost * bool(audit.account.recovered)
        )
    return (
        "If shared noise should fail, because more sites collude than a plan allows for, the "
        f"lifetime epsilon is {rounded_up(audit.fallback.epsilon)} in place of "
        f"{rounded_up(audit.account.spent().epsilon)}."
    )


def state_in_words(decisions: Decisions, approval: Entry) -> str:
    run = decisions.balance.runs[approval["nonce"]]
    if run.run[:16] in decisions.withdrawals:
        return "withdrawn" if run.released else "withdrawn, at no cost"
    return "open" if not run.closed else "closed" if run.released else "closed, at no cost"


def runs_table(audit: HomeAudit, decisions: Decisions) -> TextTable:
    audits, rows = {run.agreement.digest: run for run in audit.runs}, []
    for name, entry in decisions.approvals.items():
        run = audits.get(entry["run"])
        verdict = run.verdict if run else "no folder"
        asked = (
            f"{entry['analyst']}: {entry['workload']} on {entry['data']}. "
            if "analyst" in entry
            else ""
        )
        rows.append(
            [
                f"{when(entry)} {name}",
                f"{entry['cost']['epsilon']:g}" if entry["cost"] else "no limit",
                rounded_up(run.epsilon) if run and not run.problems else "?",
                f"{asked}Purpose: {entry['purpose']}",
                entry["who"],
                f"{state_in_words(decisions, entry)}; {verdict}",
            ]
        )
    headings = [
        "Approved (UTC)",
        "Epsilon allowed",
        "Epsilon used",
        "Who asked, and why",
        "Approved by",
        "State",
    ]
    caption = (
        "The lifetime figure is at most the sum of the allowed epsilons, and after many runs it is "
        "much less. A run that released nothing costs nothing."
    )
    return TextTable("", headings, rows, caption, text_columns=3)


def refusals_table(decisions: Decisions) -> TextTable:
    rows = [
        [f"{when(e)} {run}", e.get("analyst", ""), e.get("purpose", ""), e["who"], e["reason"]]
        for run, e in decisions.refusals.items()
        if run not in decisions.approvals
    ]
    headings = ["Refused (UTC)", "Asked by", "Purpose", "Refused by", "Reason"]
    return TextTable("Refusals", headings, rows, text_columns=4)


def rules_table(decisions: Decisions) -> TextTable:
    rows = [
        [
            str(n),
            f"{decisions.used_under(each).epsilon:g}",
            each.rule.in_words(),
            each.who,
            each.reason,
        ]
        for n, each in decisions.rules.items()
    ]
    headings = ["Rule", "Used", "What it allows", "Signed by", "Reason"]
    return TextTable("Standing rules", headings, rows, text_columns=3)


def data_sets_table(decisions: Decisions) -> TextTable:
    rows = []
    for name, data_set in decisions.data_sets.items():
        offer = data_set.offer
        unit = f"one person, by {offer.id}" if offer.id else "one record"
        holds = (
            f"arrays of the shape {list(offer.shape)}"
            if offer.shape
            else listed(offer.columns, 200)
        )
        group = f", in the group {data_set.group}" if data_set.group else ""
        rows.append([name, f"{offer.size:,}", f"{offer.test_share:.0%}", unit + group, holds])
    headings = ["Name", "Declared size", "Test share", "Protects", "On offer"]
    return TextTable("Data sets", headings, rows, text_columns=2)


def budget_chart(account: Balance) -> "Chart":
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

    from veilfed.reports.charts import ACCENT, LIMIT, figure_chart
    from veilfed.reports.figures import drawing
    from veilfed.reports.tables import evenly_spaced

    changes = [entry["index"] for entry in account.history if entry["kind"] in _CHANGES_THE_BALANCE]
    shown = set(evenly_spaced(changes, MOST_POINTS))
    points = [
        (datetime.fromisoformat(entry["time"]), then.spent().epsilon, then.budget.epsilon)
        for entry, then in account.over_time()
        if entry["index"] in shown
    ]
    points.append((datetime.now(points[-1][0].tzinfo), *points[-1][1:]))
    times, spent, budget = zip(*points, strict=True)
    with drawing(6.4, 3.0) as figure:
        axes = figure.subplots()
        axes.step(times, budget, where="post", color=LIMIT, linewidth=2, label="lifetime budget")
        axes.step(times, spent, where="post", color=ACCENT, label="spent or reserved")
        axes.fill_between(times, spent, step="post", color=ACCENT, alpha=0.15)
        axes.set(ylim=(0, 1.25 * max(*budget, *spent, 1e-9)), ylabel="Epsilon")
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        axes.legend(frameon=False, fontsize=9, ncols=2, loc="upper left")
    return figure_chart(
        figure,
        f"The lifetime epsilon over time (UTC). It stands at {rounded_up(spent[-1])} of "
        f"{budget[-1]:g}. The first runs raise it most.",
    )
