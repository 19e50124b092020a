"""Signing and revoking a site's standing rules."""

from datetime import UTC, date, datetime, timedelta
from typing import Any

from pydantic import ValidationError

from dp.account import Balance
from veilfed.agreement.decisions import Decisions
from veilfed.agreement.rule import Rule
from veilfed.deployment.home import Home, Place, checked_note, person
from veilfed.deployment.standing.data_sets import named
from veilfed.deployment.standing.membership import joined_roster
from veilfed.errors import VeilfedError
from veilfed.plan.loading import describe_error
from veilfed.text import listed

USUAL_LIFE = timedelta(days=365)


def usual_end() -> date:
    return datetime.now(UTC).date() + USUAL_LIFE


def allow(
    analyst: str,
    *,
    data: str,
    epsilon: float,
    total: float,
    reason: str,
    replaces: int | None = None,
    by: str | None = None,
    home: Place | None = None,
    **limits: Any,
) -> int:
    """Approve in advance an analyst's runs on a data set, and return the rule's number.

    `limits` may hold `kinds`, `until`, `delta`, `protection`, `shared_noise` and `parameters`.
    What the rule that it `replaces` has used counts towards its total.
    """
    place, about = Home.at(home), {"who": person(by), "reason": checked_note("--reason", reason)}
    stated = {"analyst": analyst, "data": data, "epsilon": epsilon, "total": total}
    try:
        rule = Rule.model_validate({"until": usual_end(), **stated, **limits})
    except ValidationError as error:
        raise VeilfedError(describe_error(error, Rule)) from None
    if rule.has_expired:
        raise VeilfedError(f"The rule would end on {rule.until}, which is past.")
    if rule.total < rule.epsilon:
        raise VeilfedError(f"The total, {rule.total:g}, is below one run's {rule.epsilon:g}.")
    number = place.decisions().rules_made + 1

    def check(balance: Balance) -> None:
        now = Decisions.of(balance)
        named(now, data)
        if analyst not in (analysts := joined_roster(place, now).analysts):
            raise VeilfedError(
                f"The roster has no analyst {analyst!r:.80}, only {listed(analysts)}."
            )
        if now.rules_made + 1 != number:
            raise VeilfedError("Another rule was signed meanwhile. Try again.")
        if replaces is not None:
            _check_exists(now, replaces)
        for other in (each for each in now.rules.values() if each.number != replaces):
            if any(other.rule.applies_to(analyst, data, kind) for kind in rule.kinds):
                raise VeilfedError(
                    f"Rule {other.number} covers some of these runs, and two totals would add up. "
                    f"Leave out its kinds of run ({listed(other.rule.kinds)}), or edit it. On the "
                    f"command line, that is --replaces {other.number}."
                )

    terms = rule.model_dump(mode="json")
    place.open_account().record("rule", check, rule=number, replaces=replaces, terms=terms, **about)
    return number


def revoke(rule: int, *, reason: str, by: str | None = None, home: Place | None = None) -> None:
    """End a rule. The runs that it has approved go on, unless they are withdrawn."""
    about = {"who": person(by), "reason": checked_note("--reason", reason)}
    Home.at(home).open_account().record(
        "revocation", lambda balance: _check_exists(Decisions.of(balance), rule), rule=rule, **about
    )


def _check_exists(decisions: Decisions, number: int) -> None:
    if number not in decisions.rules:
        known = listed(map(str, decisions.rules))
        raise VeilfedError(f"There is no rule {number} in force. The rules are: {known}.")
