"""The coordinator: waits for sites, has the rounds played, and hands out the result."""

import time
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from dp.ledger import Entry
from dp.randomness import Randomness
from protocol import rounds_pb2 as wire
from protocol.keys import Identity
from protocol.link import Link
from veilfed.agreement.entries import FINISHED
from veilfed.agreement.run_folder import (
    RunFolder,
    result_digest,
    site_models_digest,
    summary_digest,
)
from veilfed.errors import VeilfedError
from veilfed.federation.conversation import Question
from veilfed.federation.coordinator.attendance import Attendance, Patience
from veilfed.federation.coordinator.cohorts import DrawnCohorts, cohorts_for
from veilfed.federation.coordinator.record import RunRecord
from veilfed.federation.coordinator.round import play_round
from veilfed.federation.job import Job
from veilfed.federation.protection.base import Summing
from veilfed.federation.steps import Message, Step
from veilfed.text import listed
from veilfed.workloads.base import Metrics, Outcome, Shape, State
from veilfed.workloads.progress import Pooled, is_cut, pooled

MAX_FAILURES_IN_A_ROW = 50

Summary = dict[str, Any]


class Coordinator:
    """Made again on the same folder, it resumes. `evaluate` tests a model on public records."""

    def __init__(
        self,
        job: Job,
        identity: Identity,
        folder: RunFolder,
        randomness: Randomness,
        *,
        patience: Patience | None = None,
        evaluate: Callable[[State], Metrics] | None = None,
        on_attempt: Callable[[Entry], None] = lambda entry: None,
        absent: Collection[str] = (),
    ) -> None:
        self._job, self._folder, self._randomness = job, folder, randomness
        self._patience = patience or Patience()
        self._evaluate, self._on_attempt = evaluate, on_attempt
        self._run = RunRecord(job, identity, folder)
        self.members, self._absent = self._run.members, sorted(absent)
        for site in absent:
            self.members[site].absent = True

    @property
    def rounds_done(self) -> int:
        return self._run.progress.rounds_done

    @property
    def waiting_for(self) -> list[str]:
        return self._run.waiting_for

    @property
    def withdrawn(self) -> list[str]:
        return [site for site, member in self.members.items() if member.withdrawn]

    @property
    def accuracy(self) -> Pooled | None:
        """Of each site's latest score, but for sites whose data or ledger is in doubt."""
        sound = (
            m for m in self.members.values() if not (m.fault or is_cut(m.release.get("quality")))
        )
        answers = [member.answers for member in sound if member.answers]
        return pooled(answers) if answers else None

    def run(self, link: Link, more: Callable[[Summary], Summary] = lambda summary: {}) -> Summary:
        """Run the remaining rounds, give every site the result, and return the summary.

        `more` adds to the summary before it is signed.
        """
        run, sites, failures = self._run, Attendance(self._run, link, self._patience), 0
        cohorts = cohorts_for(run, sites, self._randomness)

        def measure(number: int) -> dict[str, Any]:
            return {"test": self._test(number), **link.clock()}

        if not run.ending and (shape := self._next()):
            wanted = self._there_before(sites) or cohorts.active(shape.share)
            sites.wait(wanted, len(wanted), self._patience.gather)
        while not run.ending and (shape := self._next()):
            if (summing := self._summing(shape, sites, cohorts)) is None:
                continue
            entry = play_round(run, shape, summing, cohorts, measure)
            self._on_attempt(entry)
            failures = failures + 1 if entry["outcome"] == "failed" else 0
            if failures >= MAX_FAILURES_IN_A_ROW:
                raise VeilfedError(
                    f"Round {entry['round']} failed {failures} times in a row. {entry['reason']}"
                )
        self.end("")
        return self._finish(sites, lambda summary: link.clock() | more(summary))

    def end(self, why: str) -> None:
        """Run no more rounds, also after a restart. `why` is recorded if some were left."""
        if not self._run.ending:
            early = (
                f"ended early, after {self.rounds_done} of {self._job.plan.rounds} rounds: {why}"
            )
            self._run.ending = early if self._next() else FINISHED
            self._run.log.append("end", reason=self._run.ending, rounds=self.rounds_done)

    def _next(self) -> Shape | None:
        shape = self._run.protection.shape()
        failed = shape is not None and not shape.size
        return shape if failed or self.rounds_done < self._job.plan.rounds else None

    def _there_before(self, sites: Attendance) -> list[str]:
        """After a restart, a site that was away before it holds nobody up."""
        run = self._run
        last = run.unfinished.staying if run.unfinished else run.progress.record.get("weights", ())
        return [site for site in sites.open_sites() if site in last]

    def _summing(self, shape: Shape, sites: Attendance, cohorts: DrawnCohorts) -> Summing | None:
        """The next attempt. None if the run ends here, or if sites left during the wait."""
        run = self._run
        if run.unfinished:
            return cohorts.take_up(run.unfinished)
        if not shape.size:
            self.end("the study's code failed")
        elif (active := len(cohorts.active(shape.share))) < sites.needed:
            left = self.withdrawn
            self.end(
                f"a round needs {sites.needed} sites that take part and have budget left, and "
                f"there remained {active}" + (f" after {listed(left)} withdrew" if left else "")
            )
        else:
            wait = self._patience.quorum
            new = run.protection.set_up(
                sites.talk((0, 0)), lambda s: bool(sites.wait([s], 1, wait))
            )
            # After a restart, even the first state must be the one that sites were shown.
            if new or not self._folder.checkpoint.exists():
                run.save()
            return cohorts.next(shape.share)
        return None

    def _finish(self, sites: Attendance, more: Callable[[Summary], Summary]) -> Summary:
        """Safe to repeat, so that a site that was away at the end can still get its result."""
        job, run, rounds, final = (
            self._job,
            self._run,
            self.rounds_done,
            self._run.protection.final(),
        )
        self._folder.journal.unlink(missing_ok=True)
        if final is not None and not self._folder.result.exists():
            job.workload.save(Outcome(rounds, final), self._folder)
        self._hand_out(sites)
        delta = job.plan.privacy.delta if job.terms.private else None
        guarantees = [m.spend["epsilon_guarantee"] for m in self.members.values() if m.spend]
        summary = {
            "status": FINISHED if run.ending == FINISHED else "ended early",
            "reason": run.ending,
            "simulated": job.agreement.simulated,
            "rounds": rounds,
            "failed_attempts": run.failed_attempts,
            "overflowed": run.progress.record.get("overflowed"),
            "test": run.progress.record.get("test") or self._test(job.plan.rounds),
            "guarantee": max(guarantees, default=0.0) if job.terms.private else None,
            "sites": {s: {"epsilon": m.epsilon, "delta": delta} for s, m in self.members.items()},
            "without_model": sites.open_sites(),
        }
        if job.plan.training.calibration_rounds:
            summary["calibrated"] = rounds == job.plan.rounds
        if self._absent:
            summary["absent"] = self._absent
        if self.withdrawn:
            summary["withdrawn"] = self.withdrawn
        last = {site: member.release for site, member in self.members.items()}
        if lowered := [
            site for site in last if last[site].get("lowered_by") and "quality" in last[site]
        ]:
            summary["lowered"] = {
                s: {k: last[s][k] for k in ("quality", "lowered_by")} for s in lowered
            }
        summary |= more(summary)
        result = {} if final is None else job.workload.result(final)
        run.log.append(
            "close",
            reason=run.ending,
            rounds=rounds,
            model=self._folder.file_digest(),
            result=result_digest(result) if result else None,
            trained=sorted(result),
            site_models=site_models_digest(self._folder),
            summary=summary_digest(summary),
            heads={site: member.head for site, member in self.members.items()},
        )
        self._folder.write_summary(summary)
        return summary

    def _hand_out(self, sites: Attendance) -> None:
        """Give the result to each site as soon as it is there, and let it go when it has signed."""
        run, link, talk = self._run, sites.link, sites.talk((self.rounds_done, 0))
        payload, tries, start = run.protection.payload(final=True), Counter[str](), time.monotonic()

        def message(site: str) -> wire.Finish:
            return wire.Finish(reason=run.ending, briefing=run.full_briefing(site))

        def let_go(site: str, _: Message) -> None:
            if not self.members[site].is_open:
                link.dismiss(site, run.ending)

        for site in self.members.keys() - sites.open_sites():
            link.dismiss(site, run.ending)
        while waiting := [s for s in sites.open_sites() if tries[s] < MAX_FAILURES_IN_A_ROW]:
            # A site that is connected is still at work, and has as long as for any answer.
            working = not link.connected().isdisjoint(waiting)
            patience = max(self._patience.gather, self._patience.reply * working)
            left = max(0.0, start + patience - time.monotonic())
            present = sites.wait(waiting, 1, min(left, self._patience.gather))
            if not (present or left):
                break
            if present:
                talk.ask(Question(present, Step.FINISH, message, let_go, payload))
                tries.update(present)

    def _test(self, rounds_done: int) -> Metrics | None:
        plan = self._job.plan
        due = rounds_done == plan.rounds or rounds_done % plan.training.evaluate_every == 0
        final = self._run.protection.final() if due and self._evaluate else None
        return self._evaluate(final) if self._evaluate and final else None
