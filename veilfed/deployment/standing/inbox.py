"""A site's examination of an analyst's run, and its answer. Nothing here looks at a record."""

import math
from functools import cached_property
from pathlib import Path

from dp.account import Balance
from dp.errors import DpError
from protocol.errors import ProtocolError
from veilfed.agreement.decisions import DataSet, Decisions, SignedRule
from veilfed.agreement.offer import Offer
from veilfed.agreement.request import REQUEST_FILE, RunRequest
from veilfed.data.cells import Matcher
from veilfed.data.limits import MAX_ARRAY_BYTES
from veilfed.data.snapshots import LABEL
from veilfed.data.table import FileLayout, listing, locate
from veilfed.deployment.account import MIN_RUN_PREFIX
from veilfed.deployment.approval import Review
from veilfed.deployment.home import Home, Place, checked_note, person
from veilfed.deployment.rosters import REFUSED_FACTOR
from veilfed.deployment.standing.data_sets import named
from veilfed.deployment.standing.membership import joined_roster, offered_roster
from veilfed.deployment.standing.run_files import NotInstalled, check_installed
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.plan.task import Value
from veilfed.text import listed, rounded_up

# Who is on the record for a refusal or a withdrawal that no person decided.
SOFTWARE_DECIDED = "veilfed"
FAULTS = (VeilfedError, DpError, ProtocolError)


class NotYet(VeilfedError):
    """The run waits for something that a person at this site can do."""


class Stranger(VeilfedError):
    """Anybody can make such a request, so it is not put on the record."""


def approve_run(run: str, *, by: str | None = None, home: Place | None = None) -> None:
    """Approve an analyst's run that waits at this site. `run` is the start of its digest."""
    find_waiting(Home.at(home), run).approve(by)


def refuse_run(run: str, *, reason: str, by: str | None = None, home: Place | None = None) -> None:
    """Refuse an analyst's run that waits at this site. The analyst is told the reason."""
    find_waiting(Home.at(home), run).refuse(checked_note("--reason", reason), person(by))


def request_folder(home: Home, run: str) -> Path:
    return home.path / "requests" / run


def stored_requests(home: Home) -> list[str]:
    return [path.parent.name for path in home.path.glob(f"requests/*/{REQUEST_FILE}")]


def waiting(home: Home, decisions: Decisions) -> list["Incoming"]:
    """The runs that wait for a person, oldest first."""
    decided = decisions.approvals.keys() | decisions.refusals.keys()
    found = (Incoming.stored(home, run) for run in stored_requests(home) if run not in decided)
    return sorted(filter(None, found), key=lambda each: each.request.body.time)


def find_waiting(home: Home, run: str) -> "Incoming":
    prefix, runs = run.replace(" ", "").lower(), waiting(home, home.decisions())
    found = [each for each in runs if each.request.agreement.digest.startswith(prefix)]
    if len(prefix) < MIN_RUN_PREFIX or len(found) != 1:
        known = listed(each.request.id for each in runs)
        raise VeilfedError(
            f"{run[:80]!r} names no run that waits here. If this site has decided on it already, "
            f"`veilfed status` and the console's Runs show it. What waits: {known}."
        )
    return found[0]


class Incoming:
    """Its files are fetched only once it is approved."""

    def __init__(self, home: Home, request: RunRequest) -> None:
        self.home, self.request = home, request
        self.folder = request_folder(home, request.id)
        self.agreement = request.agreement_in(self.folder / "files")

    @classmethod
    def stored(cls, home: Home, run: str) -> "Incoming | None":
        request = RunRequest.found_in(request_folder(home, run))
        return cls(home, request) if request else None

    def keep(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.request.save(self.folder)

    def examine(self, decisions: Decisions) -> Review:
        """Raises unless a person could approve the run now."""
        self._check_parties(decisions)
        request, data_set = self.request, self.data_set(decisions)
        if request.has_lapsed:
            raise VeilfedError("The request is over 30 days old, or a clock is wrong.")
        _ = self._plan_is_sound
        self._check_sizes(data_set.offer)
        _check_fit(self.agreement.plan, data_set.offer, request.body.data)
        review = Review(self.agreement, self.home, SOFTWARE_DECIDED, data_set.group)
        review.check_against(decisions.balance)
        try:
            check_installed(request, self.home)
        except NotInstalled as error:
            raise NotYet(str(error)) from None
        return review

    def data_set(self, decisions: Decisions) -> DataSet:
        return named(decisions, self.request.body.data)

    def rule(self, decisions: Decisions, review: Review) -> SignedRule:
        """The one that covers the run. Raises NotYet if the run is for a person to decide."""
        request, body = self.request, self.request.body
        rules = decisions.rules.values()
        asked = request.analyst.name, body.data, request.kind
        signed = next((each for each in rules if each.rule.applies_to(*asked)), None)
        if signed is None:
            raise NotYet("No standing rule covers it.")
        if review.cost is None:
            raise NotYet("No rule covers a run without privacy.")
        if excess := signed.rule.excess(review.cost, decisions.used_under(signed)):
            reason = f"Rule {signed.number} {excess}."
            if body.ask:
                raise NotYet(reason)
            raise VeilfedError(f"{reason} To put it to a person, ask again with ask=True.")
        if gap := signed.rule.gap(
            review.run_terms, self._parameters, self.data_set(decisions).offer
        ):
            raise NotYet(f"Rule {signed.number} {gap}.")
        return signed

    def why_it_waits(self, decisions: Decisions) -> str:
        try:
            self.rule(decisions, self.examine(decisions))
        except FAULTS as why:
            return str(why)
        return "A rule covers it, once the site is connected."

    def approve(self, by: str | None) -> None:
        decisions = self.home.decisions()
        self._reserve(decisions, self.examine(decisions), person(by), None)

    def approve_by_rule(self, decisions: Decisions) -> None:
        signed = self.rule(decisions, review := self.examine(decisions))
        who = f"rule {signed.number}, signed by {signed.who}"
        self._reserve(decisions, review, who, signed.number)

    def refuse(self, reason: str, who: str = SOFTWARE_DECIDED) -> None:
        about = self.about() | {"who": who, "run": self.agreement.digest, "reason": reason}
        self.home.open_account().record("refusal", self._check_undecided, **about)

    def cost_in_words(self, decisions: Decisions, review: Review) -> dict[str, str]:
        before, group = decisions.balance, self.data_set(decisions).group
        if review.cost is None:
            return {"This run's epsilon": "no limit"}
        after = review.balance_after(before)
        room = (each.room(1, group) for each in (before, after))
        spent = (rounded_up(each.spent(group).epsilon) for each in (before, after))
        return {
            "This run's epsilon": f"{review.cost.epsilon:g}",
            f"Lifetime epsilon, of {before.budget.epsilon:g}": "from {} to {}".format(*spent),
            "Further runs at epsilon 1": "from {:,} to {:,}".format(*room),
        }

    def in_words(self) -> dict[str, str]:
        body, plan = self.request.body, self.agreement.plan
        others = [site for site in self.agreement.roster.sites if site != self.home.identity.name]
        return {
            "Asked by": f"{self.request.analyst.name}, who receives the result",
            "Purpose": body.purpose,
            "Asked on": f"{body.time:%Y-%m-%d %H:%M} UTC",
            "Data set": body.data,
            "Kind": self.request.kind,
            "Protects": f"each {plan.unit}" if plan.privacy.enabled else "nobody: it adds no noise",
            "Program code": listed(plan.own_code) if plan.own_code else "none",
            "Other sites": listed(others, 50),
            **{
                f"Installed {name}": digest
                for name, digest in body.files.items()
                if plan.own_code and name.endswith(".py")
            },
        }

    def _reserve(self, decisions: Decisions, review: Review, who: str, rule: int | None) -> None:
        data_set = self.data_set(decisions)

        def check(balance: Balance) -> None:
            self._check_undecided(balance)
            now = Decisions.of(balance)
            self.examine(now)
            same_rule = rule is None or self.rule(now, review).number == rule
            if not same_rule or self.data_set(now) != data_set:
                raise NotYet("The site's rules or data sets changed meanwhile.")

        self.keep()
        share = data_set.offer.test_share
        review.reserve(check, who=who, rule=rule, test_share=share, **self.about())
        self.request.save(
            self.home.run(self.agreement.digest).path, joined_roster(self.home, decisions)
        )

    def about(self) -> dict[str, str]:
        request, body = self.request, self.request.body
        return {
            "analyst": request.analyst.name,
            "data": body.data,
            "workload": request.kind,
            "purpose": body.purpose,
        }

    def _check_undecided(self, balance: Balance) -> None:
        now = Decisions.of(balance)
        if self.request.id in now.approvals.keys() | now.refusals.keys():
            raise NotYet("This site has already decided on this run.")

    def _check_parties(self, decisions: Decisions) -> None:
        accepted = joined_roster(self.home, decisions)
        if not (unknown := self.request.unknown_to(accepted)):
            return
        offered = offered_roster(self.home, decisions)
        if offered and not self.request.unknown_to(offered):
            raise NotYet(f"This site has yet to accept roster {offered.number}.")
        fault = Stranger if self.request.analyst.name in unknown else VeilfedError
        raise fault(f"The roster that this site accepted lacks the keys of {listed(unknown)}.")

    def _check_sizes(self, offer: Offer) -> None:
        name = self.home.identity.name
        stated = self.agreement.roster.sizes.get(name), self.request.test_shares.get(name)
        if stated != (offer.size_for(self.agreement.plan), offer.test_share):
            raise VeilfedError(
                "The request does not have the size and the test share that this site declares."
            )

    @cached_property
    def _plan_is_sound(self) -> bool:
        self.request.check_plan()
        return True

    @cached_property
    def _parameters(self) -> int:
        plan, files = self.agreement.plan, check_installed(self.request, self.home).items()
        stored = sum(
            path.stat().st_size // 4 for name, path in files if name.endswith(".safetensors")
        )
        if self.request.kind == "study" or plan.own_code:
            return stored
        from veilfed.models.builtin import count_parameters

        plans = [plan, *map(plan.for_site, plan.site_models)]
        return max(
            [stored, *(count_parameters(each) for each in plans if not each.model.pretrained)]
        )


def _check_fit(plan: Plan, offer: Offer, name: str) -> None:
    """After this, no record can make the run fail."""
    task = plan.task
    if task.id != offer.id:
        own = f"one person, by {offer.id!r}" if offer.id else "one record"
        raise VeilfedError(f"In {name} the unit of privacy is {own}. No run can change that.")
    if offer.shape:
        if (
            task.columns
            or task.ranges
            or task.max_length
            or task.shape != offer.shape
            or task.kind not in ("classification", "regression")
        ):
            raise VeilfedError(
                f"{name} holds arrays of the shape {list(offer.shape)}, with one label each. Give "
                "that task.shape, and no columns."
            )
        _check_codes(offer.codes.get(LABEL), task.classes, LABEL)
        return
    try:
        if not task.columns:
            raise VeilfedError
        places = locate(offer.columns, FileLayout(plan.read_columns), name)
    except VeilfedError:
        lacking = [column for column in plan.read_columns if column not in offer.columns]
        raise VeilfedError(
            f"{name} offers no column {listing(lacking[:1])}. It offers {listing(offer.columns)}."
        ) from None
    columns = (plan.filter.columns if plan.filter else {}) | task.columns
    stated: dict[str, list[Value] | None] = {n: c.categories for n, c in columns.items()}
    if task.event:
        stated[task.event] = list(task.event_values or (0, 1))
    elif task.label and task.kind == "classification" and not task.thresholds:
        stated[task.label] = task.classes
    for column, values in stated.items():
        _check_codes(offer.codes.get(offer.columns[places[column]]), values, column)
    if REFUSED_FACTOR * offer.encoded_bytes(plan) > MAX_ARRAY_BYTES:
        limit = math.floor(MAX_ARRAY_BYTES / 2**30)
        raise VeilfedError(
            f"Encoded for this plan, {name} could pass {limit} GiB. Use fewer inputs."
        )


def _check_codes(declared: list[Value] | None, stated: list[Value] | None, column: str) -> None:
    """Events that are coded 1 and 2, and read as 0 and 1, would give a sure and wrong answer."""
    if declared and stated:
        found = {Matcher(stated).position(str(code)) for code in declared}
        if min(found) < 0 and len(found) <= len(stated):
            raise VeilfedError(
                f"At this site {column!r} has the codes {listing(declared)}, and the plan has "
                f"{listing(stated)}. Use the site's."
            )
