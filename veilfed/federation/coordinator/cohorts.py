"""Who is in the next sum: sites that are drawn, or the first to be ready in asynchronous rounds."""

import time

from dp.history import MIN_SHARE
from dp.randomness import Randomness
from feddaaw.selection import draw
from veilfed.federation.conversation import Preparation, Question
from veilfed.federation.coordinator.attendance import Attendance
from veilfed.federation.coordinator.record import RunRecord
from veilfed.federation.journal import Journal
from veilfed.federation.protection.base import Summing
from veilfed.federation.steps import Step


class DrawnCohorts:
    def __init__(self, run: RunRecord, sites: Attendance, randomness: Randomness) -> None:
        self._run, self._sites, self._randomness = run, sites, randomness
        self._ahead: tuple[list[str], Summing] | None = None

    def active(self, share: float | None) -> list[str]:
        """The sites that could be in a sum."""
        return self._sites.with_budget(share)

    def take_up(self, journal: Journal) -> Summing:
        """The attempt that a restart cut short. Its sites may be at their caps by now."""
        sites, when, chances = self._sites, journal.when, journal.chances
        if len(cohort := [site for site in sites.open_sites() if site in chances]) >= sites.needed:
            sites.quorum(cohort)
        # Copies of the ledgers are not synced, so a power cut may have taken their last lines.
        sites.talk((when[0], 0)).ask(Question(sites.wait(cohort, 0, 0), Step.CATCH_UP))
        return self._run.protection.summing(self._run.job, sites.talk(when, journal), chances)

    def next(self, share: float | None) -> Summing | None:
        """Waits until an attempt can begin. None if the active sites have changed meanwhile."""
        (drawn_from, ahead), self._ahead = self._ahead or ([], None), None
        if (there := self._sites.quorum(self.active(share))) is None:
            return None
        when = self._run.next_serial()
        if ahead and (drawn_from, ahead.talk.when, ahead.preparation.failure) == (
            there,
            when,
            None,
        ):
            return ahead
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
        self._ahead = there, self._summing(when, self._draw(there, when))
        return self._ahead[1].preparation

    def able(self, summing: Summing) -> list[str]:
        """Replies to the first steps can show spends that the coordinator had not seen."""
        active = set(self.active(summing.attempt.share))
        return [site for site in summing.sites if site in active]

    def _summing(self, when: tuple[int, int], chances: dict[str, float]) -> Summing:
        run = self._run
        journal = Journal(run.folder.journal, when, chances) if run.resumes else None
        return run.protection.summing(run.job, self._sites.talk(when, journal), chances)

    def _draw(self, there: list[str], when: tuple[int, int]) -> dict[str, float]:
        """The cohort, with each site's chance of being drawn first."""
        members, job, at_hand = self._run.members, self._run.job, set(there)
        chances = job.workload.weighting.probabilities(
            [members[s].candidate() for s in there], when[0]
        )
        uniforms = self._randomness.derive("cohort", *when).uniform(len(members))
        size = min(job.terms.quorum.cohort, len(there))
        drawn = draw(chances, size, uniforms[[site in at_hand for site in members]])
        return {there[index]: float(chances[index]) for index in drawn}


class ReadyCohorts(DrawnCohorts):
    """Buffered aggregation (Nguyen et al., 2022): every idle site trains on the newest model."""

    def __init__(self, run: RunRecord, sites: Attendance, randomness: Randomness) -> None:
        super().__init__(run, sites, randomness)
        self._training: dict[
            str, tuple[int, float]
        ] = {}  # by site, the round and the time of asking
        self._ready: list[str] = []  # in the order in which they came
        self._refused: dict[str, int] = {}  # by site, the last round in which it would not train
        self._last: Summing | None = None
        self._sent = 0  # bytes since the last attempt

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
        run, sites, when = self._run, self._sites, self._run.next_serial()
        if last := self._last:  # an attempt that failed early has left them their updates
            kept = [s for s in last.cohort if s not in last.talk.dropped]
            self._ready[:0] = [site for site in kept if run.members[site].holds_update]
            self._last = None
        while len(active := self.active(share)) >= sites.needed:
            willing = [site for site in active if self._refused.get(site) != when[0]]
            there = sites.wait(willing, 0, 0) if self._training else sites.quorum(willing)
            if there is None:
                break
            self._ready = [site for site in self._ready if site in there]
            busy = {*self._training, *self._ready}
            self._set_to_work([site for site in there if site not in busy], when[0])
            self._hear_arrivals(when[0], wait=not self._may_sum(when[0]))
            if self._may_sum(when[0]):
                size = run.job.terms.quorum.cohort
                cohort, self._ready = self._ready[:size], self._ready[size:]
                self._last = self._summing(when, dict.fromkeys(cohort, 1 / len(cohort)))
                self._last.talk.bytes_down, self._sent = self._sent, 0
                return self._last
        return None

    def look_ahead(self, current: Summing) -> None:
        """Nobody knows who will be ready next."""

    def _may_sum(self, round_number: int) -> bool:
        """Fast sites may run only so far ahead, or the model would forget the slow ones."""
        plan, since = self._run.job.plan, time.monotonic() - self._sites.patience.reply
        oldest = round_number - plan.aggregation.max_age * (round_number < plan.rounds)
        due = any(asked <= oldest and at > since for asked, at in self._training.values())
        return len(self._ready) >= self._sites.needed and not due

    def _set_to_work(self, idle: list[str], round_number: int) -> None:
        if idle:
            run = self._run
            question = Question(
                idle, Step.TRAIN, run.full_briefing, payload=run.protection.payload()
            )
            requests = self._sites.talk((round_number, 0)).requests(question)
            self._sites.link.post(requests)
            self._sent += sum(map(len, requests.values()))
            self._training |= dict.fromkeys(idle, (round_number, time.monotonic()))

    def _hear_arrivals(self, round_number: int, wait: bool) -> None:
        talk = self._sites.talk((round_number, 0))
        for site, header in self._sites.link.arrivals(wait):
            del self._training[site]
            if header is None:
                continue
            if talk.hear(Question([site], Step.TRAIN), site, header):
                self._ready.append(site)
                self._refused.pop(site, None)
            else:
                self._refused[site] = round_number


def cohorts_for(run: RunRecord, sites: Attendance, randomness: Randomness) -> DrawnCohorts:
    return (ReadyCohorts if run.job.terms.asynchronous else DrawnCohorts)(run, sites, randomness)
