"""Who is in the next sum: sites that are drawn, or the first to be ready in asynchronous rounds."""

import math
import time

import numpy as np

from dp.history import MIN_SHARE
from dp.randomness import Randomness
from feddaaw.selection import Seats, draw, rotate
from veilfed.federation.conversation import Preparation, Question
from veilfed.federation.coordinator.attendance import Attendance
from veilfed.federation.coordinator.record import RunRecord
from veilfed.federation.journal import Journal
from veilfed.federation.protection.base import Summing
from veilfed.federation.steps import Step


class DrawnCohorts:
    def __init__(self, run: RunRecord, sites: Attendance, randomness: Randomness) -> None:
        self._run, self._sites, self._randomness = run, sites, randomness
        self._ahead: tuple[object, Summing] | None = None  # with what its draw stood on

    def active(self, share: float | None) -> list[str]:
        """The sites that could be in a sum."""
        return [s for s in self._sites.open_sites() if self._run.members[s].can_afford(share)]

    def take_up(self, journal: Journal) -> Summing:
        """The attempt that a restart cut short. Its sites may be at their caps by now."""
        sites, when, chances = self._sites, journal.when, journal.chances
        cohort = [site for site in sites.open_sites() if site in journal.staying]
        if len(cohort) >= sites.needed:
            sites.quorum(cohort)
        # Copies of the ledgers are not synced, so a power cut may have taken their last lines.
        sites.talk((when[0], 0)).ask(Question(sites.wait(cohort, 0, 0), Step.CATCH_UP))
        return self._run.protection.summing(self._run.job, sites.talk(when, journal), chances)

    def next(self, share: float | None) -> Summing | None:
        """Waits until an attempt can begin. None if the active sites have changed meanwhile."""
        ahead, self._ahead = self._ahead, None
        if (there := self._sites.quorum(self.active(share))) is None:
            return None
        when = self._run.next_serial()
        if ahead and ahead[0] == self._basis(when, there) and not ahead[1].preparation.failure:
            return ahead[1]
        return self._summing(when, self._draw(there, when))

    def look_ahead(self, current: Summing) -> Preparation | None:
        """Draw the next round's cohort now, so that its keys and shares can ride along."""
        when = current.attempt.round + 1, 1
        if when[0] > self._run.job.plan.rounds or current.talk.is_taken_up:
            return None
        # A study's next share is not known yet.
        there = self._sites.wait(self.active(current.attempt.share and MIN_SHARE), 0, 0)
        if len(there) < self._sites.needed:
            return None
        self._ahead = self._basis(when, there), self._summing(when, self._draw(there, when))
        return self._ahead[1].preparation

    def able(self, summing: Summing) -> list[str]:
        """Replies to the first steps can show spends that the coordinator had not seen."""
        active = set(self.active(summing.attempt.share))
        return [site for site in summing.sites if site in active]

    def _basis(self, when: tuple[int, int], there: list[str]) -> object:
        """A site that has restarted has lost the keys that it made ahead."""
        return when, there, self._sites.link.restarts

    def _summing(self, when: tuple[int, int], chances: dict[str, float]) -> Summing:
        run = self._run
        journal = Journal(run.folder.journal, when, chances) if run.resumes else None
        return run.protection.summing(run.job, self._sites.talk(when, journal), chances)

    def _draw(self, there: list[str], when: tuple[int, int]) -> dict[str, float]:
        """The cohort, with each site's share of the odds."""
        members, job, at_hand = self._run.members, self._run.job, set(there)
        quorum, sites = job.terms.quorum, [members[site].candidate() for site in there]
        uniforms = self._randomness.derive("cohort", *when).uniform(len(members))
        uniforms = uniforms[[site in at_hand for site in members]]
        if job.terms.rotates:
            odds = job.workload.weighting.odds(sites, when[0])
            left = np.array([site.releases_left for site in sites])
            seats = Seats(quorum.min_sites, quorum.least_drawn, quorum.cohort)
            drawn = rotate(odds, left, job.plan.rounds - when[0] + 1, seats, uniforms)
            chances = odds / odds.sum()
        else:
            chances = job.workload.weighting.probabilities(sites, when[0])
            drawn = draw(chances, min(quorum.cohort, len(there)), uniforms)
        return {there[index]: float(chances[index]) for index in drawn}


class ReadyCohorts(DrawnCohorts):
    """Buffered aggregation (Nguyen et al., 2022): every idle site trains on the newest model."""

    def __init__(self, run: RunRecord, sites: Attendance, randomness: Randomness) -> None:
        super().__init__(run, sites, randomness)
        self._training: dict[str, tuple[int, float]] = {}  # by site, the round and time of asking
        self._ready: list[str] = []  # in the order in which they came
        self._refused: dict[str, int] = {}  # by site, the last round in which it would not train
        self._dropouts: dict[str, tuple[int, int]] = {}  # by site, how many in a row, and the last
        self._last: Summing | None = None
        # Since the last attempt, for the next one's entry in the log.
        self._sent = 0
        self._lost: dict[str, str] = {}

    def active(self, share: float | None) -> list[str]:
        # A site at its cap that refuses has lost its last update in a restart.
        members = self._run.members
        return [
            site
            for site in self._sites.open_sites()
            if members[site].can_afford(share)
            or (members[site].holds_update and site not in self._refused)
        ]

    def next(self, share: float | None) -> Summing | None:
        sites, when = self._sites, self._run.next_serial()
        if self._last:
            self._review(self._last)
            self._last = None
        while len(active := self.active(share)) >= sites.needed:
            willing = [site for site in active if self._refused.get(site) != when[0]]
            there = sites.wait(willing, 0, 0) if self._awaited() else sites.quorum(willing)
            if there is None:
                break
            self._ready = [site for site in self._ready if site in there]
            busy = {*self._training, *self._ready}
            self._set_to_work([site for site in there if site not in busy], when[0])
            self._hear_arrivals(when[0], wait=not self._cohort(when[0]))
            if cohort := self._cohort(when[0]):
                self._ready = [site for site in self._ready if site not in cohort]
                self._last = self._summing(when, dict.fromkeys(cohort, 1 / len(cohort)))
                talk, lost = self._last.talk, self._lost
                talk.dropped |= {site: why for site, why in lost.items() if site not in cohort}
                talk.bytes_down, self._sent, self._lost = self._sent, 0, {}
                return self._last
        return None

    def look_ahead(self, current: Summing) -> None:
        """Nobody knows who will be ready next."""

    def _review(self, last: Summing) -> None:
        for site in last.cohort:
            if site in last.talk.dropped:
                self._dropouts[site] = self._dropouts.get(site, (0, 0))[0] + 1, last.talk.when[0]
            elif self._run.members[site].holds_update:  # the attempt failed before its upload
                self._ready.append(site)
            else:
                self._dropouts.pop(site, None)

    def _awaited(self) -> dict[str, int]:
        """The sites that train within the deadline, with the rounds whose models they have."""
        since = time.monotonic() - self._sites.patience.reply
        return {site: number for site, (number, at) in self._training.items() if at > since}

    def _cohort(self, round_number: int) -> list[str]:
        """Empty while the sum has to wait."""
        run, needed, awaited = self._run, self._sites.needed, self._awaited()
        # Fast sites may run only so far ahead, or the model would forget the slow ones.
        ahead = run.job.plan.aggregation.max_age * (round_number < run.job.plan.rounds)
        if min(awaited.values(), default=math.inf) <= round_number - ahead:
            return []
        # A sum can have no site to spare, so it does not count on one that failed it lately.
        doubted = {s for s, (n, last) in self._dropouts.items() if round_number <= last + 2**n}
        steady = len(set(self._ready) - doubted)
        if len(self._ready) < needed or steady < needed <= steady + len(awaited.keys() - doubted):
            return []
        oldest_first = sorted(self._ready, key=lambda s: (s in doubted, run.members[s].entered[0]))
        return oldest_first[: run.job.terms.quorum.cohort]

    def _set_to_work(self, idle: list[str], round_number: int) -> None:
        if idle:
            run, talk = self._run, self._sites.talk((round_number, 0))
            payload = run.protection.payload()
            self._sites.link.post(
                talk.requests(Question(idle, Step.TRAIN, run.full_briefing, payload=payload))
            )
            self._sent += talk.bytes_down
            self._training |= dict.fromkeys(idle, (round_number, time.monotonic()))

    def _hear_arrivals(self, round_number: int, wait: bool) -> None:
        talk = self._sites.talk((round_number, 0))
        for site, header in self._sites.link.arrivals(wait):
            del self._training[site]
            member, entered = self._run.members[site], self._run.members[site].entered
            if talk.hear(Step.TRAIN, site, header or b"") and member.holds_update:
                self._ready.append(site)
                self._refused.pop(site, None)
            elif header and member.entered == entered:  # or it was sent too little of the history
                self._refused[site] = round_number
        self._lost |= talk.dropped


def cohorts_for(run: RunRecord, sites: Attendance, randomness: Randomness) -> DrawnCohorts:
    return (ReadyCohorts if run.job.terms.asynchronous else DrawnCohorts)(run, sites, randomness)
