"""What a site has decided about its federation, read from its account's history alone."""

from dataclasses import dataclass, field
from typing import Self

from dp.account import Balance
from dp.ledger import Entry
from dp.lifetime import Budget, total
from veilfed.agreement.offer import Offer
from veilfed.agreement.rule import Rule


@dataclass(frozen=True)
class DataSet:
    offer: Offer
    group: str | None
    folder: str  # under the home's datasets; it holds the source's location and the snapshot


@dataclass(frozen=True)
class SignedRule:
    number: int
    rule: Rule
    who: str
    reason: str
    # An edited rule carries on the total of those that it replaced.
    lineage: frozenset[int]


@dataclass
class Decisions:
    """`approvals`, `refusals` and `withdrawals` are by the start of each run's digest."""

    balance: Balance
    roster: str | None = None
    declined_rosters: set[str] = field(default_factory=set)
    data_sets: dict[str, DataSet] = field(default_factory=dict)
    rules: dict[int, SignedRule] = field(default_factory=dict)
    rules_made: int = 0
    approvals: dict[str, Entry] = field(default_factory=dict)
    refusals: dict[str, Entry] = field(default_factory=dict)
    withdrawals: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, balance: Balance) -> Self:
        decisions = cls(balance)
        for entry in balance.history:
            decisions.take_in(entry)
        return decisions

    def used_under(self, signed: SignedRule) -> Budget:
        under = (entry for entry in self.approvals.values() if entry.get("rule") in signed.lineage)
        runs = (self.balance.runs[entry["nonce"]] for entry in under)
        return total(run.cost for run in runs if run.cost and run.counts)

    def open_requests(self) -> dict[str, Entry]:
        """The approvals of analysts' runs that have not ended."""
        asked = ((run, entry) for run, entry in self.approvals.items() if "analyst" in entry)
        return {run: entry for run, entry in asked if not self.balance.runs[entry["nonce"]].closed}

    def take_in(self, entry: Entry) -> None:
        match entry["kind"]:
            case "roster":
                self.roster = entry["digest"]
                self.rules = {number: self.rules[number] for number in entry["rules"]}
            case "roster refusal":
                self.declined_rosters.add(entry["digest"])
            case "data set":
                offer = Offer.model_validate(entry["offer"])
                self.data_sets[entry["data"]] = DataSet(offer, entry["group"], entry["folder"])
                self._end_rules_on(entry["data"])
            case "data set removal":
                del self.data_sets[entry["data"]]
                self._end_rules_on(entry["data"])
            case "rule":
                self.rules_made = number = entry["rule"]
                replaced = self.rules.pop(entry["replaces"], None)
                lineage = frozenset({number, *(replaced.lineage if replaced else ())})
                rule = Rule.model_validate(entry["terms"])
                self.rules[number] = SignedRule(
                    number, rule, entry["who"], entry["reason"], lineage
                )
            case "revocation":
                del self.rules[entry["rule"]]
            case "approval":
                self.approvals[entry["run"][:16]] = entry
            case "refusal":
                self.refusals[entry["run"][:16]] = entry
            case "withdrawal":
                self.withdrawals.add(self.balance.runs[entry["nonce"]].run[:16])

    def _end_rules_on(self, data: str) -> None:
        """A rule was signed for the columns and the unit that its data set had then."""
        self.rules = {number: each for number, each in self.rules.items() if each.rule.data != data}
