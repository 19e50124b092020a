"""A site's decision to join one run. Nothing else lets `site` start."""

from dp.account import Balance, Budget, Reservation
from dp.errors import AccountError, BudgetError
from protocol.certificates import check_dates
from veilfed.agreement.account_coverage import check_unit
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import Consent, open_ledger
from veilfed.agreement.policy import Policy
from veilfed.agreement.run_folder import open_own_folder
from veilfed.deployment.home import Home, Place, checked_note, person
from veilfed.deployment.rosters import SPOKEN_DIGITS, agree, spoken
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
    Review(plan, roster, by=by, group=group, home=home).approve(digest, purpose)


class Review:
    """A proposed run as one site sees it. Making one records nothing."""

    def __init__(
        self,
        plan: PlanSource,
        roster: Place,
        *,
        by: str | None = None,
        group: str | None = None,
        home: Place | None = None,
    ) -> None:
        self._home, self._who, self._group = Home.at(home), person(by), group
        self.agreement = agreement = agree(plan, roster)
        self.site = member_name(self._home, agreement)
        self.run_terms = terms_of(agreement)
        self.terms = self.run_terms.site(self.site)
        privacy = agreement.plan.privacy
        self._cost = Budget(privacy.epsilon, privacy.delta) if privacy.enabled else None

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
            f"This run takes: {self._cost or 'more than any budget can describe'}"
        )

    def check(self) -> None:
        """Raise, and record a refusal, unless the site's policy and budget allow the run."""
        balance = self._home.checked_balance()
        try:
            policy = Policy.from_fields(balance.policy)
            policy.check(self.run_terms)
            if self._cost and policy.units == "same":
                check_unit(self._home, balance, self.agreement.plan, self._group)
            balance.check(self.agreement.roster.nonce, self._cost, self._group)
        except (VeilfedError, AccountError, BudgetError) as error:
            self.refuse(str(error))
            raise

    def refuse(self, reason: str) -> None:
        self._home.open_account().refuse(self.agreement.digest, self._who, reason)

    def approve(self, digest: str, purpose: str) -> None:
        purpose, heard = checked_note("--purpose", purpose), digest.replace(" ", "").lower()
        if len(heard) < SPOKEN_DIGITS:
            raise VeilfedError(f"Give all {SPOKEN_DIGITS} characters of the digest.")
        if not self.agreement.digest.startswith(heard):
            self.refuse("The digest differs from the one that was read out.")
            raise VeilfedError(
                f"These files have the digest {spoken(self.agreement.digest)}, not the one given: "
                "the plan, a file that it names or the roster differs. Ask the organiser for them."
            )
        self.check()
        nonce, run = self.agreement.roster.nonce, self.agreement.digest
        account, plan = self._home.open_account(), self.agreement.plan
        account.reserve(
            nonce, run, self._cost, plan.unit, self._who, purpose, self._group, plan.task.id
        )
        folder = self._home.run(run)
        open_own_folder(folder, self.agreement, self._home.identity)
        consent = Consent(self._who, purpose)
        open_ledger(self.agreement, self._home.identity, folder, self.terms, consent)


def member_name(home: Home, agreement: Agreement) -> str:
    """The site's name, if the roster holds its present card."""
    card, roster = home.identity.card, agreement.roster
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
