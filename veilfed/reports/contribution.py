"""What a site is told of its part: why its weight was cut, and what it added to the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from feddaaw.contribution import contributions, credit, is_vouched_for
from veilfed.audit.findings import Audit, SiteAudit
from veilfed.data.tasks import task_for
from veilfed.reports.tables import TextTable
from veilfed.workloads.progress import is_cut, pooled
from veilfed.workloads.weighting import BySize

# A site's effect is remarked on from below this share of its weight.
REMARKED = 0.7


class Cause(NamedTuple):
    finding: str
    check: str


# By a ledger's `lowered_by`.
CAUSES = {
    "upright": Cause(
        "the shared model gets its records wrong more often than chance would",
        "Check whether its outcome is coded the other way round, such as 0 for yes, against "
        "task.classes and task.thresholds.",
    ),
    "learnable": Cause(
        "no model predicts its labels, not even one trained on them",
        "Check that its labels belong to the rows beside them: a column that was sorted or joined "
        "by itself does this.",
    ),
    "agreeing": Cause(
        "the shared model did not come to fit its labels",
        "Check its label codes, and each column's units and coding, against the plan. If its "
        'records are sound but unlike the others\', train longer or use strategy = "fedavg".',
    ),
    # Only in ledgers of 0.1.0.
    "steady": Cause("its first layer turned much further than the others'", ""),
}


class Added(TypedDict):
    weight: float  # the site's share of all weight in the run's sums
    effect: float  # that, times a factor from -1 to 1
    credit: float


def cut_in_words(release: Mapping[str, Any]) -> str | None:
    """From a ledger's line with a weight, if that was clearly cut."""
    cause, quality = CAUSES.get(release.get("lowered_by") or ""), release.get("quality")
    if cause is None or not is_cut(quality):
        return None
    finding = f"Its weight is cut to {quality:.0%} of the usual, as {cause.finding}."
    return f"{finding} {cause.check}".strip()


def cuts_in(audit: Audit) -> dict[str, str]:
    """By site, the notice of a cut that stood at its last release."""
    found = {}
    for name, site in audit.sites.items():
        last = next((spend for spend in reversed(site.spends) if spend.quality is not None), None)
        if last and (cut := cut_in_words({"quality": last.quality, "lowered_by": last.lowered_by})):
            found[name] = cut
    return found


def contributions_of(audit: Audit) -> dict[str, Added]:
    """Empty unless the audit covers a sound training run with all of its ledgers."""
    plan = audit.agreement.plan
    if plan.study_table or audit.own_site or audit.problems:
        return {}
    sites = audit.sites.values()
    weights = [sum(spend.weight or 0 for spend in site.spends) for site in sites]
    if not sum(weights):
        return {}
    scale = BySize(task_for(plan.task), plan.rounds).scale
    effects = contributions([site.standing for site in sites], weights, scale)
    figures = zip(audit.sites, weights, effects.tolist(), credit(effects).tolist(), strict=True)
    return {
        site: {"weight": weight / sum(weights), "effect": effect, "credit": share}
        for site, weight, effect, share in figures
    }


def contribution_table(audit: Audit) -> TextTable:
    found, cuts, records = contributions_of(audit), cuts_in(audit), []
    chance = task_for(audit.agreement.plan.task).chance
    for name, site in audit.sites.items():
        score = site.standing.received
        record = {
            "Site": name,
            "Right answers": _right_answers(site),
            "Score": f"{score.accuracy:.0%} ± {2 * score.error:.0%}" if score else "-",
        }
        if own := found.get(name):
            record |= {
                "Share of sums": f"{own['weight']:.1%}",
                "Effect": f"{own['effect']:+.1%}",
                "Credit": f"{own['credit']:.1%}",
            }
        records.append(record | {"Statement": cuts.get(name) or _statement(site, own, chance)})
    caption = (
        "Right answers are those of the last model that the site scored, with a 95% interval. The "
        "score is what the site is judged by, give or take two errors: smoothed, and with two or "
        "three classes, balanced between them. "
    )
    if found:
        caption += (
            "Effect is the site's share of all sums, times a factor from 1, where its score may be "
            "about as good as the others', to -1, where it is clearly no better than chance. "
            "Credit shares out the positive effects, so among sound sites it follows their sizes. "
            "It undervalues sound records that are unlike the others, and a site that lies can "
            "raise its own."
        )
    else:
        caption += "Shares of credit need the coordinator's folder, with all ledgers sound."
    return TextTable.from_records("What each site contributed", records, caption, 1)


def _right_answers(site: SiteAudit) -> str:
    if not site.answers:
        return "-"
    return "{value:.0%} ({low:.0%} to {high:.0%})".format_map(pooled(site.answers[-1:]))


def _statement(site: SiteAudit, own: Added | None, chance: float) -> str:
    if all(spend.quality is None for spend in site.spends) or (own and not own["weight"]):
        return "No update of its own is on record in a sum."
    if own and own["effect"] <= 0:
        return "The model fits its records poorly. Check its labels, and each column's units."
    if own and own["effect"] < REMARKED * own["weight"]:
        return "The model fits its records less well than the others'. Some labels may be wrong."
    if not is_vouched_for(site.standing, chance):
        return "It counts for its weight, though what it released is too little to judge it by."
    return "It counts for its weight, and the model does better than chance on its records."
