"""Making and renewing a party's keys, and starting again after losing them."""

from pathlib import Path

from dp.account import read_balance
from dp.errors import AccountError, LedgerError
from dp.lifetime import Budget
from protocol.errors import ProtocolError
from protocol.keys import IDENTITY_FILE, Identity, verify_signature
from veilfed.agreement.account_coverage import in_words, least_spent, read_traces
from veilfed.agreement.files import write_atomically
from veilfed.agreement.policy import Policy
from veilfed.deployment.home import Home, Place, person
from veilfed.errors import VeilfedError

LIFETIME_DELTA = 1e-4
NEW_KEYS = "new-keys"


def keygen(
    name: str,
    *,
    budget: float | None,
    delta: float = LIFETIME_DELTA,
    by: str | None = None,
    home: Place | None = None,
) -> Path:
    """Make a party's keys, and return the path of its public card.

    `budget` is a site's lifetime epsilon. A coordinator or an analyst has none, and gives None.
    """
    place, identity, who = Home.at(home), Identity.generate(name), person(by)
    if (place.path / IDENTITY_FILE).exists():
        raise VeilfedError(
            f"{place.path} already holds keys. To replace them, use `veilfed keygen --renew`; "
            "for another party, give another --home."
        )
    if place.account.exists() or place.runs.exists() or place.last_spend_files():
        raise VeilfedError(
            f"{place.path} holds a site's history but not its keys. Restore {IDENTITY_FILE} from "
            "a backup, or use `veilfed recover`."
        )
    lifetime = None if budget is None else lifetime_budget(budget, delta)
    identity.save(place.path)
    if lifetime:
        place.open_account().create(lifetime, Policy().model_dump(), who)
    return _publish(place, identity)


def renew_keys(*, by: str | None = None, home: Place | None = None) -> Path:
    """Replace the keys and keep the account. If interrupted, call it again."""
    place, who = Home.at(home), person(by)
    staging, name = place.path / NEW_KEYS, place.identity.name
    if not (staging / IDENTITY_FILE).exists():
        _check_no_open_run(place)
        Identity.generate(name).save(staging)
    new = Identity.load(staging)
    if place.account.exists() and not _signed_by(place.account, new):
        place.open_account().renew_key(new.card.signing_key, new.sign, who)
    card = _publish(place, new)
    (staging / IDENTITY_FILE).replace(place.path / IDENTITY_FILE)
    staging.rmdir()
    return card


def recover(
    name: str,
    *,
    old_budget: float,
    budget: float,
    old_delta: float = LIFETIME_DELTA,
    delta: float = 2 * LIFETIME_DELTA,
    by: str | None = None,
    home: Place | None = None,
) -> Path:
    """Give a site that lost its account or keys new ones, with all of its old budget charged.

    Nothing can show that the lost account spent less. Files that remain are kept, and the old
    budget must cover what they show.
    """
    place, identity, who = Home.at(home), Identity.generate(name), person(by)
    lifetime, lost = lifetime_budget(budget, delta), Budget(old_budget, old_delta)
    keys = place.path / IDENTITY_FILE
    if _intact(place):
        raise VeilfedError(
            f"The keys and the account in {place.path} are intact, so there is nothing to "
            "recover. To change the budget, use `veilfed account --budget`."
        )
    least = least_spent(read_traces(place), [place.account, *place.old_accounts()], lost)
    if not lost.covers(least):
        raise VeilfedError(
            f"The files that remain in {place.path} show that this site has spent at least "
            f"{in_words(least)}, so its old budget was not {lost}. Give the true --old-budget "
            "and --old-delta."
        )
    # New keys keep every run that the lost account approved from being resumed.
    for old in (keys, place.account):
        if old.exists():
            place.set_aside(old, identity.card)
    identity.save(place.path)
    place.account_as(identity).create(lifetime, Policy().model_dump(), who, lost)
    return _publish(place, identity)


def lifetime_budget(epsilon: float, delta: float) -> Budget:
    if not 0 <= delta < 1:
        raise VeilfedError(f"--delta is {delta:g}, but it must be at least 0 and below 1.")
    return Budget(epsilon, delta)


def _check_no_open_run(place: Home) -> None:
    runs = place.checked_balance().runs.values() if place.account.exists() else ()
    for run in (run for run in runs if not run.closed):
        raise VeilfedError(
            f"Run {run.run[:16]} is still open and needs the present keys. Let it finish, or "
            f"leave it with `veilfed withdraw {run.run[:16]}`."
        )


def _intact(place: Home) -> bool:
    try:
        place.checked_balance()
    except (ProtocolError, LedgerError, AccountError, VeilfedError):
        return False
    return True


def _signed_by(account: Path, identity: Identity) -> bool:
    try:
        read_balance(account, identity.card.signing_key, verify_signature)
    except (LedgerError, AccountError):
        return False
    return True


def _publish(place: Home, identity: Identity) -> Path:
    write_atomically(place.card, identity.card.to_json())
    return place.card
