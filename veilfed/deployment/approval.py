"""A site's decision to join one run. Nothing else lets `site` start."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dp.account import Balance, Reservation
from dp.errors import AccountError, BudgetError
from dp.lifetime import Budget
from protocol.certificates import check_dates
from protocol.roster import Parties
from veilfed.agreement.account_coverage import check_unit
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import Consent, open_ledger
from veilfed.agreement.policy import Policy
from veilfed.agreement.run_folder import open_own_folder
from veilfed.deployment.home import Home, Place, checked_note, person
from veilfed.deployment.rosters import agree, is_heard, spoken
from veilfed.errors import VeilfedError
from veilfed.plan.loading import PlanSource
from veilfed.workloads.registry import terms_of


def approve(
    plan: PlanSource,
    roster: Place,
    *,
    digest: str,
    purpose: str,
    by: str | None = None,
    group: str | None = None,
    home: Place | None = None,
) -> None:
    """Reserve a run's cost. `digest` is the one that the other parties read out."""
    Review(agree(plan, roster), Home.at(home), by, group).approve(digest, purpose)


class Review:
    """A proposed run as one site sees it. Making one records nothing."""

    def __init__(
        self, agreement: Agreement, home: Home, by: str | None, group: str | None = None
    ) -> None:
        self.agreement, self._home, self._who, self._group = agreement, home, person(by), group
        self.site = member_name(self._home, agreement.roster)
        self.run_terms = terms_of(agreement)
        self.terms = self.run_terms.site(self.site)
        privacy = agreement.plan.privacy
        self.cost = Budget(privacy.epsilon, privacy.delta) if privacy.enabled else None

    def budget_in_words(self) -> str:
        balance = self._home.checked_balance()
        size = self.agreement.roster.sizes[self.site]
        others = ", ".join(name for name in self.agreement.roster.sites if name != self.site)
        return (
            f"This site: {self.site}, declared size {size:,}\n"
            f"Coordinator: {self.agreement.roster.coordinator.name}\n"
            f"Other sites: {others or 'none'}\n"
            f"Lifetime budget: {balance.budget}\n"
            f"Left before this run: {balance.left(self._group)}\n"
            f"This run takes: {self.cost or 'more than any budget can describe'}\n"
            f"Room for runs at epsilon 1: {balance.room(1, self._group):,} before it, "
            f"{self.balance_after(balance).room(1, self._group):,} after"
        )

    def balance_after(self, balance: Balance) -> Balance:
        return balance.with_run(self.cost, self.terms.at_cap, self._group)

    def check(self) -> None:
        """Raise, and record a refusal, unless the site's policy and budget allow the run."""
        balance = self._home.checked_balance()
        with self._refusing():
            self.check_against(balance)

    def check_against(self, balance: Balance) -> None:
        policy = Policy.from_fields(balance.policy)
        policy.check(self.run_terms)
        if self.cost and policy.units == "same":
            check_unit(self._home, balance, self.agreement.plan, self._group)
        balance.check(self.agreement.roster.nonce, self.cost, self.terms.at_cap, self._group)

    def refuse(self, reason: str) -> None:
        account = self._home.open_account()
        account.record("refusal", who=self._who, run=self.agreement.digest, reason=reason)

    def approve(self, digest: str, purpose: str) -> None:
        purpose = checked_note("--purpose", purpose)
        if not is_heard(self.agreement.digest, digest):
            self.refuse("The digest differs from the one that was read out.")
            raise VeilfedError(
                f"These files have the digest {spoken(self.agreement.digest)}, not the one given: "
                "the plan, a file that it names or the roster differs. Ask the organiser for them."
            )
        self.check()
        with self._refusing():
            self.reserve(self.check_against, purpose=purpose)

    def reserve(self, check: Callable[[Balance], None], **fields: Any) -> None:
        """`check` sees the account under its lock. `fields` go on the record."""
        agreement, home, plan = self.agreement, self._home, self.agreement.plan
        fields = {"who": self._who, "unit": plan.unit, "id": plan.task.id} | fields
        run = agreement.roster.nonce, agreement.digest
        home.open_account().reserve(
            *run, self.cost, self.terms.at_cap, self._group, check, **fields
        )
        folder = home.run(agreement.digest)
        open_own_folder(folder, agreement, home.identity)
        consent = Consent(fields["who"], fields["purpose"])
        open_ledger(agreement, home.identity, folder, self.terms, consent)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (VeilfedError, AccountError, BudgetError) as error:
            self.refuse(str(error))
            raise


def member_name(home: Home, roster: Parties) -> str:
    """The site's name, if the roster holds its present card."""
    card = home.identity.card
    if card == roster.coordinator:
        raise VeilfedError(
            f"The keys in {home.path} are the coordinator's. Give the site's own --home."
        )
    if roster.sites.get(card.name) != card:
        fault = "another card for" if card.name in roster.sites else "no site named"
        raise VeilfedError(
            f"The roster has {fault} {card.name}. Send {home.card} to the organiser and ask "
            "for a new roster."
        )
    for party in (card, roster.coordinator):
        check_dates(party.certificate, party.name)
    return card.name


def reservation_for(balance: Balance, agreement: Agreement) -> Reservation:
    reservation = balance.runs.get(agreement.roster.nonce)
    if reservation is None:
        raise VeilfedError("This site has not approved this run. Run `veilfed approve` first.")
    if reservation.run != agreement.digest:
        raise VeilfedError(
            f"This site approved the digest {spoken(reservation.run)}, but these files have "
            f"{spoken(agreement.digest)}: the plan, one of its files or the roster was changed. "
            "Put the approved files back. A changed plan needs a new roster and a new approval."
        )
    return reservation


def consent_for(balance: Balance, agreement: Agreement) -> Consent:
    entry = next(
        entry
        for entry in balance.history
        if entry["kind"] == "approval" and entry["run"] == agreement.digest
    )
    return Consent(entry["who"], entry["purpose"])


def is_withdrawn(balance: Balance, agreement: Agreement) -> bool:
    return any(
        entry["kind"] == "withdrawal" and entry["nonce"] == agreement.roster.nonce
        for entry in balance.history
    )
