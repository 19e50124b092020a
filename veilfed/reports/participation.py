"""The report's tables on who took part and why, and on what left each site."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

from veilfed.audit.findings import Audit, SiteAudit
from veilfed.reports.contribution import CAUSES
from veilfed.reports.tables import TextTable, evenly_spaced, for_workload
from veilfed.text import count, rounded_up

_RULES = {
    "size": "A site's weight followed its declared size.",
    "feddaaw": (
        "FedDAAW: a site's weight is its declared size times a quality factor between 0.1 and 1. "
        "The factor falls when the signals that it sends are clearly out of line with the others'. "
        "Each site works out its own weight; the coordinator cannot choose it."
    ),
    "feddaaw-paper": (
        "FedDAAW as published: sites are drawn by their past accuracy, share of the data, "
        "first-layer cosine and free resources, and weighted by their accuracy."
    ),
}
_CHANCES = {
    "size": "Every available site had the same chance. ",
    "feddaaw": "A site's chance followed its signals and the releases that it had left. ",
}

_ENGINES = {"opacus": "Opacus", "tuned": "veilfed's tuned path", "autograd": "plain autograd"}


def rule_in_words(audit: Audit) -> str:
    plan, sizes = audit.agreement.plan, audit.agreement.roster.sizes
    cohort = audit.terms.quorum.cohort
    drawn = f"Each round drew {cohort:,} of the {count(len(sizes), 'site')}. "
    if cohort == len(sizes):
        drawn = "Every available site was asked to join every round. "
    if audit.terms.asynchronous:
        least, floor = audit.terms.quorum.min_sites, audit.terms.freshness(plan.aggregation.max_age)
        drawn = (
            f"Each round summed the first sites to be ready, at least {least}. An update from an "
            f"older model counted less, and at least {floor:.0%} as much. "
        )
    if plan.study_table:
        return drawn + "A study adds up what the sites send, with no weights."
    if plan.unit == "site":
        return drawn + "A site is the unit of privacy, so all had the same chance and weight."
    rule = audit.terms.demand.weighting
    if audit.terms.rotates:
        drawn = f"The {count(len(sizes), 'site')} took turns, up to {cohort:,} a round. "
        drawn += "A site whose signals failed a test got fewer turns. " * (rule == "feddaaw")
    elif rule in _CHANCES and cohort < len(sizes) and not audit.terms.asynchronous:
        drawn += _CHANCES[rule]
    return drawn + _RULES[rule]


def weights_table(audit: Audit) -> TextTable:
    sizes = audit.agreement.roster.sizes
    total, faulty, records = sum(sizes.values()), audit.faulty, []
    ages = audit.terms.asynchronous
    for site in audit.sites.values():
        spends = site.spends
        joined = {s.sent_in_round or s.round for s in spends if s.outcome in ("counted", "unknown")}
        records.append(
            {
                "Site": site.name,
                "Size share": f"{sizes[site.name] / total:.1%}",
                "Chance": _mean((s.chance for s in spends), ".1%"),
                "Rounds": f"{len(joined):,}" + "+" * (site.name in faulty),
                "Accuracy": _mean((s.accuracy for s in spends), ".1%"),
                "Cosine": _mean((s.cosine for s in spends), ".4f"),
                "Quality": _mean((s.quality for s in spends), ".2f"),
                **({"Age": _mean((s.age for s in spends), ".1f")} if ages else {}),
                "Weight": _mean((s.weight for s in spends), ".1%"),
                "Why": _why(audit, site),
            }
        )
    caption = (
        "Means over the rounds that a site joined. Weight is the share of the round's average, "
        "checked against the weights that the sites signed. "
        "A noised accuracy can fall outside 0 to 100%. "
    )
    if any(site.standing.pulls for site in audit.sites.values()):
        caption += (
            "A cosine above 0 means that its updates went the way that the first layer moved."
        )
    elif any(site.standing.cosines for site in audit.sites.values()):
        caption += "A cosine of 1 means that the first layer did not turn."
    if audit.terms.quorum.cohort == len(sizes) or audit.terms.asynchronous or audit.terms.rotates:
        # With no draw, a chance of 25% would read as one round in four.
        records = [{name: r[name] for name in r if name != "Chance"} for r in records]
    else:
        caption += " Chance is that of being drawn first, on the coordinator's word alone."
    return TextTable.from_records("Why each site was chosen and weighted", records, caption, 1)


def setbacks_table(audit: Audit, most: int) -> TextTable:
    rows, failures = [], []
    for attempt in audit.attempts:
        when = [str(attempt.round), str(attempt.attempt)]
        for site, why in attempt.dropped.items():
            # The log's note of a withdrawal carries the site's signature, and has its own row.
            if site not in audit.withdrawals or attempt.round < audit.withdrawals[site]:
                rows.append([*when, f"{site} dropped out. {why}"])
        if attempt.outcome == "failed":
            failures.append([*when, f"The attempt failed. {attempt.reason}"])
            rows.append(failures[-1])
    caption = ""
    if len(rows) > most:
        # A failed attempt costs every site a release, so these come before mere dropouts.
        shown = "failed attempts" if failures else "dropouts"
        caption = (
            f"There were {count(len(rows) - len(failures), 'dropout')} and "
            f"{count(len(failures), 'failed attempt')}."
        )
        rows = failures or rows
        caption += f" Only the {f'first {most} ' * (len(rows) > most)}{shown} are listed."
    left = [[str(done), "", f"{site} withdrew."] for site, done in audit.withdrawals.items()]
    rows = sorted(rows[:most] + left, key=lambda row: int(row[0]))
    headings = ["Round", "Attempt", "What happened"]
    return TextTable("Dropouts and failed attempts", headings, rows, caption, 1)


def departures_table(audit: Audit) -> TextTable:
    faulty, records = audit.faulty, []
    for site in audit.sites.values():
        left = Counter(item for spend in site.spends for item in spend.left)
        items = [f"{item} ({times:,})" for item, times in left.items()]
        items += [f"ledger line ({site.lines:,})"] if site.lines else []
        if site.name in faulty:
            items.append("perhaps more" if items else "unknown")
        approval = site.approval
        records.append(
            {
                "Site": site.name,
                "What left (times)": ", ".join(items) or "nothing on record",
                "Engine": ", ".join(_ENGINES.get(name, name) for name in site.engines) or "-",
                "Approved": f"{approval.time[:10]} by {approval.approver}" if approval else "",
                "Purpose": approval.purpose if approval else "",
            }
        )
    caption = "The engine is the code that computed and clipped each gradient."
    records, study = for_workload(audit, records), bool(audit.terms.plan.study_table)
    title = "Everything that left each site"
    return TextTable.from_records(title, records, "" if study else caption, 4 - study)


def releases_table(audit: Audit, site: SiteAudit, most: int) -> TextTable:
    records = [
        {
            "Time (UTC)": spend.time[:19].replace("T", " "),
            "Round": str(spend.round),
            "Attempt": str(spend.attempt),
            "Epsilon": rounded_up(spend.epsilon),
            "Accuracy": _mean([spend.accuracy], ".1%"),
            "Cosine": _mean([spend.cosine], ".4f"),
            "Quality": _mean([spend.quality], ".2f"),
            "Weight": _mean([spend.weight], ".1%"),
            "Outcome": spend.outcome,
            "What left": ", ".join(spend.left),
        }
        for spend in evenly_spaced(site.spends, most)
    ]
    caption = f"{most} of {len(site.spends):,} releases. veilfed audit --csv lists them all."
    records = for_workload(audit, records)
    return TextTable.from_records("", records, caption if len(site.spends) > most else "", 2)


def _why(audit: Audit, site: SiteAudit) -> str:
    if not site.spends:
        faulty = site.name in audit.faulty
        return (
            "Unknown: its ledger is faulty." if faulty else "It was never drawn, or never answered."
        )
    plan = audit.agreement.plan
    lowered = [s for s in site.spends if s.quality is not None and s.quality < 0.995]
    if audit.terms.demand.weighting == "feddaaw-paper":
        reason = "Weighted by its accuracy."
    elif lowered:
        causes = Counter(CAUSES[s.lowered_by].finding for s in lowered if s.lowered_by in CAUSES)
        reason = (
            f"Weight lowered in {len(lowered):,} of {count(len(site.spends), 'release')}, "
            f"first in round {lowered[0].round}"
        )
        reason += f", mostly as {causes.most_common(1)[0][0]}." if causes else " by its signals."
    else:
        reason = "Equal weight." if plan.unit == "site" else "Full weight for its size."
        if audit.terms.asynchronous:
            reason = "Lowered for age alone, if at all."
    last = site.spends[-1].round
    at_cap = site.approval and len(site.spends) >= site.approval.terms.cap
    if at_cap and last < plan.rounds and not audit.terms.rotates:
        reason += f" Retired at its cap in round {last}."
    return reason


def _mean(values: Iterable[float | None], form: str) -> str:
    known = [value for value in values if value is not None]
    return format(fmean(known), form) if known else "-"
