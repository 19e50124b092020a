"""What an audit found."""

from dataclasses import dataclass, field
from typing import Literal

from dp.account import Balance
from dp.accountant import Release
from dp.lifetime import Budget
from dp.terms import Terms
from feddaaw.standing import Standing
from protocol.roster import StandingRoster
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.entries import FINISHED, ApprovalEntry, AttemptEntry
from veilfed.agreement.request import RunRequest
from veilfed.agreement.terms import RunTerms
from veilfed.display import Block, Shown, TextTable
from veilfed.text import count, printable, rounded_up
from veilfed.workloads.progress import Answers

Verdict = Literal["verified", "unfinished", "failed"]
# "unknown" is an attempt whose end the audited files do not tell.
Fate = Literal["counted", "dropped", "failed", "unknown"]


@dataclass(frozen=True)
class Finding:
    party: str
    place: str
    reason: str

    def __str__(self) -> str:
        return printable(f"{self.party}: {self.place}: {self.reason}")


@dataclass(slots=True)
class Spent:
    """One release by one site. Epsilons are recomputed and cumulative; None without privacy."""

    round: int
    attempt: int
    time: str
    epsilon: float | None
    epsilon_train: float | None
    epsilon_validation: float | None
    left: list[str]
    scored: str | None
    accuracy: float | None
    deviation: float | None
    cosine: float | None
    quality: float | None
    lowered_by: str | None
    outcome: Fate = "unknown"
    chance: float | None = None
    weight: float | None = None
    engine: str | None = None
    # Where its vector was sent, if it was. In asynchronous rounds that can be a later round.
    sent_in_round: int | None = None
    sent_in_attempt: int | None = None
    age: int | None = None


@dataclass
class SiteAudit:
    """Figures cover the lines that verified. After a fault, the site may have spent more."""

    name: str
    approval: ApprovalEntry | None = None
    spends: list[Spent] = field(default_factory=list)
    releases: list[Release] = field(default_factory=list)  # one total for each mechanism
    answers: list[Answers] = field(default_factory=list)
    standing: Standing = field(default_factory=Standing)
    epsilon: float | None = None
    guarantee: float | None = None
    fallback: float | None = None
    opacus_epsilon: float | None = None
    closed: str | None = None
    lines: int = 0
    head: str = ""

    @property
    def engines(self) -> list[str]:
        return list(dict.fromkeys(spend.engine for spend in self.spends if spend.engine))

    @property
    def failed_attempts(self) -> int:
        """Releases that were paid for and entered no model."""
        return sum(spend.outcome in ("failed", "dropped") for spend in self.spends)


@dataclass(repr=False)
class Audit(Shown):
    """The audit of one run, from the coordinator's folder or from one site's own."""

    agreement: Agreement
    terms: RunTerms
    own_site: str | None
    sites: dict[str, SiteAudit]
    attempts: list[AttemptEntry]
    ending: str | None
    problems: list[Finding]
    notes: list[str]
    account: Balance | None = None
    withdrawals: dict[str, int] = field(default_factory=dict)  # by site, the rounds done by then
    request: RunRequest | None = None  # in a standing federation
    federation: StandingRoster | None = None

    @property
    def known_roster(self) -> tuple[str, str]:
        """The name and digest of the roster that the parties have seen."""
        if self.federation:
            return f"Roster {self.federation.number}", self.federation.digest
        return "Roster", self.agreement.roster.digest

    @property
    def verdict(self) -> Verdict:
        return "failed" if self.problems else "unfinished" if self.ending is None else "verified"

    @property
    def ok(self) -> bool:
        return self.verdict == "verified"

    @property
    def private(self) -> bool:
        return self.terms.private

    @property
    def epsilon(self) -> float | None:
        """The most that any audited site has spent."""
        spent = (site.epsilon or 0.0 for site in self.sites.values())
        return max(spent, default=0.0) if self.private else None

    @property
    def guarantee(self) -> float | None:
        """The weakest of the audited sites' guarantees: the figure to quote."""
        if not self.private:
            return None
        budget = self.agreement.plan.privacy.epsilon
        return max(site.guarantee or budget for site in self.sites.values())

    @property
    def faulty(self) -> set[str]:
        """The sites whose figures may be incomplete."""
        return {problem.party for problem in self.problems} & self.sites.keys()

    @property
    def ended_early(self) -> bool:
        return self.ending not in (None, FINISHED)

    @property
    def site_terms(self) -> set[Terms]:
        return {site.approval.terms for site in self.sites.values() if site.approval}

    @property
    def headline(self) -> str:
        if self.problems:
            return (
                f"Audit failed with {count(len(self.problems), 'problem')}. The record was changed "
                "or breaks the plan, so the figures cover only what could be verified."
            )
        whose = f"The ledger of {self.own_site} is" if self.own_site else "All ledgers are"
        opening = f"Verified. {whose} intact."
        if self.ended_early and self.own_site and not self.sites[self.own_site].spends:
            return f"{opening} The run ended before this site had released anything."
        if self.ended_early:
            opening += " The run ended early."
        if self.ending is None:
            opening = (
                f"Unfinished. {whose} intact so far, but there is no closing entry: "
                "the run has yet to start, is still going, or stopped."
            )
        if not self.private:
            return f"{opening} The run has NO differential privacy."
        plan, whose = self.agreement.plan, "Its" if self.own_site else "Each site's"
        figures = (
            f"epsilon {rounded_up(self.guarantee)} of the plan's {plan.privacy.epsilon:g}, with "
            f"delta {plan.privacy.delta:g}, per {plan.unit}"
        )
        if self.agreement.simulated:
            return f"{opening} A simulation protects nobody. Deployed, it would give {figures}."
        return f"{opening} {whose} guarantee is {figures}."

    def _blocks(self) -> list[Block]:
        rows = [
            [site.name, f"{len(site.spends):,}", *map(rounded_up, (site.epsilon, site.guarantee))]
            for site in self.sites.values()
        ]
        sites = TextTable("", ["Site", "Releases", "Epsilon spent", "Guarantee"], rows)
        return [self.headline, *map(str, self.problems), sites, *self.notes]


@dataclass(repr=False)
class HomeAudit(Shown):
    """The audit of a site's lifetime account and of every run that it keeps."""

    site: str
    account: Balance | None
    runs: list[Audit]
    problems: list[Finding]
    fallback: Budget | None = None  # what the account comes to if shared noise should fail

    @property
    def verdict(self) -> Verdict:
        verdicts = {run.verdict for run in self.runs}
        if self.problems or "failed" in verdicts:
            return "failed"
        return "unfinished" if "unfinished" in verdicts else "verified"

    @property
    def ok(self) -> bool:
        return self.verdict == "verified"

    @property
    def headline(self) -> str:
        kind = "recovered account" if self.account and self.account.recovered else "account"
        held = f"{kind} of {self.site} and its {count(len(self.runs), 'run')}"
        return {
            "verified": f"Verified. The {held} are intact.",
            "unfinished": f"Unfinished. The {held} are intact, but not every run has closed.",
            "failed": f"Audit failed. There are problems in the {held}.",
        }[self.verdict]

    def _blocks(self) -> list[Block]:
        return [self.headline, *map(str, self.problems), *(run.headline for run in self.runs)]
