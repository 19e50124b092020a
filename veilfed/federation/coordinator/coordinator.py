"""The coordinator: draws cohorts, collects sums and keeps the run's record."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from dp.ledger import Entry, Ledger
from dp.randomness import Randomness
from feddaaw.selection import draw
from protocol import rounds_pb2 as wire
from protocol.keys import Identity
from protocol.link import Link
from secure_agg.errors import Aborted
from veilfed import SOFTWARE
from veilfed.agreement.run_folder import (
    RunFolder,
    result_digest,
    site_models_digest,
    summary_digest,
)
from veilfed.errors import VeilfedError
from veilfed.federation.coordinator.checkpoint import Checkpoint
from veilfed.federation.job import Job
from veilfed.federation.members import Conversation, Member, Receiver
from veilfed.federation.protection.base import OpenCustody, SealedCustody
from veilfed.federation.protection.masks import collect
from veilfed.federation.results import round_results

MAX_FAILURES_IN_A_ROW = 50
FINISHED = "finished"

Metrics = dict[str, float]
Summary = dict[str, Any]


@dataclass(frozen=True)
class Patience:
    """Seconds to wait."""

    reply: float = 3600.0  # for a site's answer, training included
    gather: float = 600.0  # for all sites at the start and the end, before going on with enough
    quorum: float = 86_400.0  # for enough sites, before stopping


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
        evaluate: Callable[[np.ndarray], Metrics] | None = None,
        on_attempt: Callable[[Entry], None] = lambda entry: None,
    ) -> None:
        self._job, self._folder, self._randomness = job, folder, randomness
        self._patience, self._evaluate, self._on_attempt = (
            patience or Patience(),
            evaluate,
            on_attempt,
        )
        folder.open_for(job.agreement)
        self.members = {site: Member(job, site, folder) for site in job.sizes}
        self._progress, stored = Checkpoint.load(folder.checkpoint)
        self._custody = (SealedCustody if job.encrypted else OpenCustody)(job, stored)
        self._log = Ledger(
            folder.log,
            identity.sign,
            identity.card.verify,
            SOFTWARE,
            name=job.agreement.digest,
            sync=not job.agreement.simulated,
        )
        self._begun, self._failed, self._ending = (0, 0), 0, ""
        self._resume()

    @property
    def rounds_done(self) -> int:
        return self._progress.rounds_done

    def run(self, link: Link, more: Callable[[Summary], Summary] = lambda summary: {}) -> Summary:
        """Run the remaining rounds, give every site the model, and return the summary.

        `more` adds to the summary before it is signed.
        """
        if not self._ending:
            self._gather(link, self._active())
        failures = 0
        while not self._ending and self.rounds_done < self._job.plan.rounds:
            if len(self._active()) < self._job.quorum.min_sites:
                break
            entry = self._attempt(link)
            self._on_attempt(entry)
            failures = failures + 1 if entry["outcome"] == "failed" else 0
            if failures >= MAX_FAILURES_IN_A_ROW:
                raise VeilfedError(
                    f"Round {entry['round']} failed {failures} times in a row. {entry['reason']}"
                )
        return self._finish(link, more)

    def end(self, why: str) -> None:
        """Run no more rounds, also after a restart. `why` is recorded if some were left."""
        if not self._ending:
            done, planned = self.rounds_done, self._job.plan.rounds
            early = f"ended early, after {done} of {planned} rounds: {why}"
            self._ending = FINISHED if done == planned else early
            self._log.append("end", reason=self._ending, rounds=done)

    def _attempt(self, link: Link) -> Entry:
        """One try at the next round, top to bottom."""
        job, custody, round_number = self._job, self._custody, self.rounds_done + 1
        available = self._available(link)
        number = self._begun[1] + 1 if self._begun[0] == round_number else 1
        # Logged first: sites never enter an attempt twice, so a restart must know to skip it.
        self._log.append("begin", round=round_number, attempt=number)
        self._begun = round_number, number
        chances = self._draw_cohort(available, round_number, number)
        payload = custody.payload()
        attempt = job.attempt(round_number, number, list(chances), payload)
        talk = Conversation(self.members, link, self._begun, self._patience.reply)

        def announce(expected: str, receive: Receiver) -> list[str]:
            def message(site: str) -> wire.Announce:
                return wire.Announce(cohort=attempt.cohort, briefing=self._briefing(site))

            return talk.ask(attempt.cohort, "announce", message, expected, receive, payload)

        record: dict[str, Any] = {"round": round_number, "attempt": number, "chances": chances}
        try:
            summed = collect(job, attempt, self.members, talk, announce)
            overflowed = custody.apply(attempt, summed, self.members, talk)
        except Aborted as error:
            self._failed += 1
            record |= {"outcome": "failed", "reason": str(error)}
        else:
            self._progress.rounds_done = round_number
            self._progress.counted |= {site: list(self._begun) for site in summed.survivors}
            record |= {"outcome": "done", "overflowed": overflowed, "test": self._test_if_due()}
            spends = {site: self.members[site].spend for site in summed.survivors}
            record |= round_results(job.task, spends)
        record |= {
            "dropped": talk.dropped,
            "epsilons": {site: self.members[site].epsilon for site in attempt.cohort},
            "heads": {site: self.members[site].head for site in attempt.cohort},
            "bytes_up": talk.bytes_up,
            "bytes_down": talk.bytes_down,
        }
        if record["outcome"] == "done":
            self._progress.record = record
            self._save()
        return self._log.append("attempt", **record)

    def _draw_cohort(
        self, available: list[str], round_number: int, number: int
    ) -> dict[str, float]:
        """The cohort, with each site's chance of being drawn first."""
        candidates = [self.members[site].candidate() for site in available]
        chances = self._job.weighting.probabilities(candidates, round_number)
        uniforms = self._randomness.derive("cohort", round_number, number).uniform(
            len(self.members)
        )
        at_hand = set(available)
        drawn = draw(
            chances,
            min(self._job.quorum.cohort, len(available)),
            uniforms[[site in at_hand for site in self.members]],
        )
        return {available[index]: float(chances[index]) for index in drawn}

    def _active(self) -> list[str]:
        return [site for site, member in self.members.items() if member.active]

    def _gather(self, link: Link, sites: Collection[str]) -> frozenset[str]:
        return link.wait_for(lambda connected: connected.issuperset(sites), self._patience.gather)

    def _available(self, link: Link) -> list[str]:
        """Wait until a round can start, and return the sites that could join it."""
        active, needed = self._active(), self._job.quorum.min_sites
        self._fetch_key(link)
        connected = link.wait_for(
            lambda connected: len(connected.intersection(active)) >= needed, self._patience.quorum
        )
        available = [site for site in active if site in connected]
        if len(available) < needed:
            raise VeilfedError(
                f"Only {len(available)} sites are connected, and a round needs {needed}. The run "
                f"stopped after round {self.rounds_done}; the same command takes it up again, and "
                "--end-now hands out the model as it is."
            )
        return available

    def _fetch_key(self, link: Link) -> None:
        custody, holder = self._custody, self._job.key_holder
        if not isinstance(custody, SealedCustody) or custody.ready:
            return
        talk = Conversation(self.members, link, (0, 0), self._patience.reply)
        for _ in range(MAX_FAILURES_IN_A_ROW):
            if holder not in link.wait_for(lambda sites: holder in sites, self._patience.quorum):
                break
            custody.fetch_key(talk)
            if custody.ready:
                return self._save()
        reason = talk.dropped.get(holder, "It is not connected.")
        raise VeilfedError(f"{holder} did not make the shared key. {reason}")

    def _finish(self, link: Link, more: Callable[[Summary], Summary]) -> Summary:
        """Safe to repeat, so that a site that was away at the end can still get its model."""
        job, model, rounds = self._job, self._custody.model, self.rounds_done
        self.end(
            f"a round needs {job.quorum.min_sites} sites that take part and have budget left, "
            f"and there remained {len(self._active())}"
        )
        if model is not None and not self._folder.model.exists():
            job.learner.save(model, self._folder.model)
        self._hand_out(link)
        delta = job.plan.privacy.delta if job.plan.privacy.enabled else None
        guarantees = [m.spend["epsilon_guarantee"] for m in self.members.values() if m.spend]
        summary = {
            "status": FINISHED if self._ending == FINISHED else "ended early",
            "reason": self._ending,
            "simulated": job.agreement.simulated,
            "rounds": rounds,
            "failed_attempts": self._failed,
            "overflowed": self._progress.record.get("overflowed"),
            "test": self._progress.record.get("test") or self._test(),
            "guarantee": max(guarantees, default=0.0) if job.plan.privacy.enabled else None,
            "sites": {s: {"epsilon": m.epsilon, "delta": delta} for s, m in self.members.items()},
            "without_model": self._unclosed(),
        }
        summary |= more(summary)
        self._log.append(
            "close",
            reason=self._ending,
            rounds=rounds,
            model=self._folder.model_digest(),
            result=None if model is None else result_digest(model),
            site_models=site_models_digest(self._folder),
            summary=summary_digest(summary),
            heads={site: member.head for site, member in self.members.items()},
        )
        self._folder.write_summary(summary)
        return summary

    def _hand_out(self, link: Link) -> None:
        """Give the model to each site as soon as it is there, until all have it or time is up."""
        talk = Conversation(self.members, link, (self.rounds_done, 0), self._patience.reply)
        payload, deadline = (
            self._custody.payload(final=True),
            time.monotonic() + self._patience.gather,
        )
        tries = dict.fromkeys(self._unclosed(), 0)

        def message(site: str) -> wire.Finish:
            return wire.Finish(reason=self._ending, briefing=self._briefing(site))

        while waiting := {s for s in self._unclosed() if tries[s] < MAX_FAILURES_IN_A_ROW}:
            left = max(0.0, deadline - time.monotonic())
            present = sorted(waiting & link.wait_for(lambda sites: bool(sites & waiting), left))
            if not present:
                break
            talk.ask(present, "finish", message, "closed", lambda *_: None, payload)
            tries |= {site: tries[site] + 1 for site in present}

    def _unclosed(self) -> list[str]:
        return [s for s, member in self.members.items() if not member.closed and not member.fault]

    def _briefing(self, site: str) -> wire.Briefing:
        briefing = self._custody.briefing(site)
        briefing.counted_round, briefing.counted_attempt = self._progress.counted.get(site, (0, 0))
        briefing.sketch[:] = self._job.sketch
        return briefing

    def _test_if_due(self) -> Metrics | None:
        plan, done = self._job.plan, self.rounds_done
        return (
            self._test()
            if done == plan.rounds or done % plan.training.evaluate_every == 0
            else None
        )

    def _test(self) -> Metrics | None:
        model = self._custody.model
        return self._evaluate(model) if self._evaluate and model is not None else None

    def _save(self) -> None:
        # A simulation is never resumed, since its seed repeats it.
        if not self._job.agreement.simulated:
            self._progress.save(self._folder.checkpoint, self._custody.stored())

    def _resume(self) -> None:
        logged = 0
        for entry in self._log.entries():
            if entry["kind"] == "begin":
                self._begun = entry["round"], entry["attempt"]
            elif entry["kind"] == "attempt" and entry["outcome"] == "done":
                logged = entry["round"]
            elif entry["kind"] == "attempt":
                self._failed += 1
            elif entry["kind"] == "end":
                self._ending = entry["reason"]
        if not self._log.length:
            self._log.append("start", run=self._job.agreement.digest)
        if logged > self.rounds_done:
            raise VeilfedError(
                f"{self._folder.checkpoint} is missing or older than the log, which shows round "
                f"{logged} done. Put the newest one back, or start a new run."
            )
        if logged < self.rounds_done:
            self._log.append("attempt", **self._progress.record)
