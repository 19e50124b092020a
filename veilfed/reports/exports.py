"""An audit as JSON and as CSV."""

import csv
import io
from dataclasses import asdict, fields
from typing import Any

from dp.account import Balance
from veilfed.agreement.agreement import plan_digest
from veilfed.audit.findings import Audit, HomeAudit, SiteAudit, Spent
from veilfed.reports.contribution import contributions_of
from veilfed.reports.description import describe_audit
from veilfed.text import printable

FORMAT_VERSION = 1
_SPEND_FIELDS = [field.name for field in fields(Spent)]


def to_dict(audit: Audit | HomeAudit) -> dict[str, Any]:
    common = {
        "version": FORMAT_VERSION,
        "verdict": audit.verdict,
        "ok": audit.ok,
        "headline": audit.headline,
        "problems": [asdict(problem) for problem in audit.problems],
        "lifetime": audit.account and _lifetime(audit.account),
    }
    if isinstance(audit, HomeAudit):
        return common | {
            "site": audit.site,
            "fallback": audit.fallback and asdict(audit.fallback),
            "history": audit.account.history if audit.account else [],
            "runs": [to_dict(run) for run in audit.runs],
        }
    agreement, plan, added = audit.agreement, audit.agreement.plan, contributions_of(audit)
    return common | {
        "warnings": describe_audit(audit).warnings,
        "notes": audit.notes,
        "plan": plan_digest(agreement),
        "run": agreement.digest,
        "roster": agreement.roster.digest,
        "own_site": audit.own_site,
        "ending": audit.ending,
        "simulated": agreement.simulated,
        "private": audit.private,
        "unit": plan.unit,
        "noise": plan.privacy.noise if audit.private else None,
        "protection": plan.aggregation.protection,
        "budget": plan.privacy.epsilon if audit.private else None,
        "failed_attempts": [
            {"round": attempt.round, "attempt": attempt.attempt, "reason": attempt.reason}
            for attempt in audit.attempts
            if attempt.outcome == "failed"
        ],
        "sites": {
            name: _site(audit, site) | {"contribution": added.get(name)}
            for name, site in audit.sites.items()
        },
    }


def to_csv(audit: Audit | HomeAudit) -> str:
    """One row for each release of each site."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["run", "verdict", "site", *_SPEND_FIELDS, "epsilon_guarantee", "delta"])
    for run in audit.runs if isinstance(audit, HomeAudit) else [audit]:
        for site in run.sites.values():
            opening = [run.agreement.digest, run.verdict, site.name]
            closing = [site.guarantee, _delta(run)]
            for spend in site.spends:
                writer.writerow(
                    map(spreadsheet_cell, [*opening, *_spend(spend).values(), *closing])
                )
    return output.getvalue()


def _site(audit: Audit, site: SiteAudit) -> dict[str, Any]:
    return {
        "epsilon": site.epsilon,
        "epsilon_guarantee": site.guarantee,
        "fallback_epsilon": site.fallback,
        "opacus_epsilon": site.opacus_epsilon,
        "delta": _delta(audit),
        "failed_attempts": site.failed_attempts,
        "engines": site.engines,
        "approver": site.approval and site.approval.approver,
        "purpose": site.approval and site.approval.purpose,
        "closed": site.closed,
        "lines": site.lines,
        "head": site.head,
        "rounds": [_spend(spend) for spend in site.spends],
    }


def _spend(spend: Spent) -> dict[str, Any]:
    return {name: getattr(spend, name) for name in _SPEND_FIELDS}


def _delta(audit: Audit) -> float | None:
    return audit.agreement.plan.privacy.delta if audit.private else None


def _lifetime(account: Balance) -> dict[str, Any]:
    return {
        "budget": asdict(account.budget),
        "spent": asdict(account.spent()),
        "left": asdict(account.left()),
        "runs_left_at_epsilon_1": account.room(1),
        "renyi_order": account.order,
        "left_by_group": {group: asdict(account.left(group)) for group in account.groups},
        "released_without_privacy": account.unbounded,
    }


def spreadsheet_cell(value: object) -> object:
    """Keep text from being read as a formula by a spreadsheet, or obeyed by a terminal."""
    if isinstance(value, list):
        value = "; ".join(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
