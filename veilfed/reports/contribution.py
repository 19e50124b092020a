"""What a site is told of its part: why its weight was cut, and what it added to the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from feddaaw.contribution import contributions, credit
from veilfed.audit.findings import Audit, SiteAudit
from veilfed.data.tasks import task_for
from veilfed.reports.tables import TextTable
from veilfed.workloads.progress import pooled
from veilfed.workloads.weighting import BySize

# Noise alone lowers a sound site's weight a little now and then. Nobody is alarmed over that.
TOLD_BELOW = 0.7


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
    if cause is None or quality is None or quality >= TOLD_BELOW:
        return None
    return f"Its weight is cut to {quality:.0%}, as {cause.finding}. {cause.check}".strip()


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
    found, sizes, records = contributions_of(audit), audit.terms.sizes, []
    for name, site in audit.sites.items():
        record = {"Site": name, "Declared size": f"{sizes[name]:,}", "Accuracy": _accuracy(site)}
        if own := found.get(name):
            record |= {
                "Weight": f"{own['weight']:.1%}",
                "Effect": f"{own['effect']:+.1%}",
                "Credit": f"{own['credit']:.1%}",
            }
        records.append(record | {"Statement": _statement(site, own)})
    caption = "Accuracy is that of the last model that the site scored, with its 95% interval. "
    if found:
        caption += (
            "Weight is the site's share of all sums. Effect is that times a factor from 1, where "
            "the model fits the site about as well as the others, to -1, where it does no better "
            "than chance. Credit shares out the positive effects. These are estimates from what "
            "the sites released. They undervalue sound records that are unlike the others, and a "
            "site that lies can raise its own."
        )
    else:
        caption += (
            "Shares of credit need the coordinator's folder, with sound ledgers of all sites."
        )
    return TextTable.from_records("What each site contributed", records, caption, 1)


def _accuracy(site: SiteAudit) -> str:
    if not site.answers:
        return "-"
    return "{value:.0%} ({low:.0%} to {high:.0%})".format_map(pooled(site.answers[-1:]))


def _statement(site: SiteAudit, own: Added | None) -> str:
    weighed = [spend for spend in site.spends if spend.quality is not None]
    if not weighed or (own and not own["weight"]):
        return "No update of its own is on record in a sum."
    last = weighed[-1]
    if cut := cut_in_words({"quality": last.quality, "lowered_by": last.lowered_by}):
        return cut
    if own is None:
        return "It ended with no clear cut in its weight."
    if own["effect"] <= 0:
        return f"The model fits its records poorly. {CAUSES['agreeing'].check}"
    if own["effect"] < TOLD_BELOW * own["weight"]:
        return "The model fits its records less well than the others'. Some labels may be wrong."
    return "It counts for its weight: nothing that it released is clearly out of line."
