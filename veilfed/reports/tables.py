"""The tables of an audit as plain text cells, for the terminal and for the page."""

from collections.abc import Sequence
from typing import TypeVar

from dp.account import Balance
from dp.lifetime import Budget
from veilfed.agreement.rule import Rule
from veilfed.audit.findings import Audit, SiteAudit
from veilfed.display import TextTable
from veilfed.text import count, rounded_up

Item = TypeVar("Item")
_TRAINING_COLUMNS: tuple[str, ...] = ("Accuracy", "Cosine", "Quality", "Weight", "Engine")


def evenly_spaced(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` of the items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(i * (len(items) - 1) / (most - 1))] for i in range(most)]


def for_workload(audit: Audit, records: list[dict[str, str]]) -> list[dict[str, str]]:
    """Without the columns that only training fills, or only a run that holds records out."""
    unused = _TRAINING_COLUMNS if audit.terms.plan.study_table else ()
    unused += () if audit.terms.demand.validation_share else ("Training", "Validation")
    return [{name: cell for name, cell in r.items() if name not in unused} for r in records]


def sites_table(audit: Audit) -> TextTable:
    faulty, sites = audit.faulty, audit.sites.values()
    records = []
    for site in sites:
        record = {"Site": site.name}
        if audit.private:
            last = site.spends[-1] if site.spends else None
            record |= {
                "Epsilon": rounded_up(site.epsilon),
                "Training": rounded_up(last.epsilon_train if last else 0),
                "Validation": rounded_up(last.epsilon_validation if last else 0),
                "Guarantee": rounded_up(site.guarantee),
            }
        if any(s.fallback for s in sites):
            record["Fallback"] = rounded_up(site.fallback)
        if any(s.opacus_epsilon is not None for s in sites):
            record["Opacus"] = rounded_up(site.opacus_epsilon)
        state = "open" if site.closed is None else "closed"
        record |= {
            "Releases": f"{len(site.spends):,}",
            "Failed": f"{site.failed_attempts:,}",
            "Ledger": "FAULTY" if site.name in faulty else state,
        }
        if site.name in faulty:
            # What verified is only a floor, and a plain 0.000 would read as nothing spent.
            floors = record.keys() & {"Epsilon", "Training", "Validation", "Releases", "Failed"}
            record |= {name: record[name] + "+" if site.spends else "?" for name in floors}
        if site.approval is None:
            record |= dict.fromkeys(record.keys() & {"Guarantee", "Fallback", "Opacus"}, "?")
        records.append(record)
    caption = "Failed counts the releases that entered no result."
    if audit.private:
        split = ": the larger of training and validation, which use different records"
        split *= bool(audit.terms.demand.validation_share)
        caption = (
            "The guarantee is the epsilon of all the releases that the site approved. Epsilon is "
            f"that of the releases so far{split}. {caption}"
        )
    if "Fallback" in records[0]:
        caption += " Fallback is the guarantee if more sites collude than the plan allows for."
    if "Opacus" in records[0]:
        caption += " Opacus adds its own margin of error, so it comes out a little higher."
    if faulty:
        caption += " A faulty ledger is counted up to its fault (+), or not at all (?)."
    return TextTable.from_records("Sites", for_workload(audit, records), caption, text_columns=1)


def round_tables(audit: Audit, most_rounds: int | None, width: int) -> list[TextTable]:
    """Epsilon after each round, for `width` sites a table. One site gets its split too."""
    rounds = sorted({spend.round for site in audit.sites.values() for spend in site.spends})
    if not audit.private or not rounds:
        return []
    shown = evenly_spaced(rounds, most_rounds or len(rounds))
    title = "Epsilon after each round"
    if len(shown) < len(rounds):
        title += f" ({len(shown)} of {len(rounds):,} rounds shown)"
    if audit.own_site:
        wanted = set(shown)
        records = [
            {
                "Round": str(spend.round),
                "Attempt": str(spend.attempt),
                "Epsilon": rounded_up(spend.epsilon),
                "Training": rounded_up(spend.epsilon_train),
                "Validation": rounded_up(spend.epsilon_validation),
            }
            for spend in audit.sites[audit.own_site].spends
            if spend.round in wanted
        ]
        return [TextTable.from_records(title, for_workload(audit, records))]
    sites, faulty, tables = list(audit.sites.values()), audit.faulty, []
    for start in range(0, len(sites), width):
        columns = {
            site.name: _column(site, shown, site.name in faulty)
            for site in sites[start : start + width]
        }
        rows = [list(row) for row in zip(map(str, shown), *columns.values(), strict=True)]
        marked = any(cell.endswith("*") for row in rows for cell in row)
        caption = "* The site paid for an attempt that entered no result." if marked else ""
        tables.append(TextTable(title, ["Round", *columns], rows, caption))
    return tables


def lifetime_table(account: Balance) -> TextTable:
    amounts: dict[str, Budget] = {
        "Budget": account.budget,
        "Spent or reserved": account.spent(),
        "Left": account.left(),
    }
    amounts |= {f"Left for {group}": account.left(group) for group in account.groups}
    rows = [[name, f"{b.epsilon:g}", f"{b.delta:g}"] for name, b in amounts.items()]
    unbounded = " A run without privacy has released data, which no budget covers."
    slower = " That is more than the epsilon left suggests, since runs cost less than their sum."
    room = account.room(1)
    caption = room_in_words(room) + slower * (room > account.left().epsilon)
    caption += unbounded * account.unbounded
    return TextTable("Lifetime account", ["", "Epsilon", "Delta"], rows, caption)


def room_in_words(runs: int) -> str:
    return f"There is room for {count(runs, 'more run')} at epsilon 1."


def history_table(account: Balance) -> TextTable:
    rows = []
    for entry in account.history:
        amount = entry.get("cost") or entry.get("budget")
        reservation = account.runs.get(entry.get("nonce", ""))
        run = reservation.run if reservation else entry.get("run")
        details = [
            run and f"run {run[:16]}",
            amount and Budget(**amount),
            entry.get("lost") and f"charged for a lost account: {Budget(**entry['lost'])}",
            "key" in entry and f"key {entry['key'][:16]}",
            "unit" in entry and f"per {entry['unit']}",
            entry.get("id") and f"by {entry['id']!r}",
            ", ".join(f"{key}={least}" for key, least in entry.get("policy", {}).items()),
            "number" in entry and f"roster {entry['number']}, digest {entry['digest'][:16]}",
            entry["kind"] in ("rule", "revocation") and f"rule {entry['rule']}",
            "terms" in entry and Rule.model_validate(entry["terms"]).in_words(),
            "analyst" in entry and f"asked by {entry['analyst']}",
            *(entry.get(name) for name in ("data", "group", "purpose", "reason")),
        ]
        summary = "; ".join(str(detail) for detail in details if detail)
        rows.append(
            [entry["time"][:19].replace("T", " "), entry["kind"], entry.get("who", ""), summary]
        )
    return TextTable("History", ["Time (UTC)", "Event", "Who", "Details"], rows, text_columns=3)


def _column(site: SiteAudit, rounds: list[int], faulty: bool) -> list[str]:
    spends, cells, taken = site.spends, [], 0
    wasted = {spend.round for spend in spends if spend.outcome in ("failed", "dropped")}
    for number in rounds:
        while taken < len(spends) and spends[taken].round <= number:
            taken += 1
        if faulty and number > (spends[-1].round if spends else 0):
            cells.append("?")
        else:
            epsilon = spends[taken - 1].epsilon if taken else 0
            cells.append(rounded_up(epsilon) + "*" * (number in wasted))
    return cells
