"""The coordinator: waits for sites, has the rounds played, and hands out the result."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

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
from veilfed.federation.coordinator.record import RunRecord
from veilfed.federation.coordinator.round import play_round
from veilfed.federation.job import Job
from veilfed.federation.members import Conversation
from veilfed.federation.steps import Step
from veilfed.workloads.base import Metrics, Outcome, Shape

MAX_FAILURES_IN_A_ROW = 50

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
        self._patience = patience or Patience()
        self._evaluate, self._on_attempt = evaluate, on_attempt
        self._run = RunRecord(job, identity, folder)
        self.members = self._run.members

    @property
    def rounds_done(self) -> int:
        return self._run.progress.rounds_done

    def run(self, link: Link, more: Callable[[Summary], Summary] = lambda summary: {}) -> Summary:
        """Run the remaining rounds, give every site the result, and return the summary.

        `more` adds to the summary before it is signed.
        """
        needed, failures = self._job.terms.quorum.min_sites, 0
        talk_in = partial(Conversation, self.members, link, timeout=self._patience.reply)
        if not self._run.ending:
            link.wait_for(set(self._active()).issubset, self._patience.gather)
        while not self._run.ending and (shape := self._next()) and len(self._active()) >= needed:
            if not shape.size:
                self.end("the study's code failed")
                break
            available = self._available(link, talk_in((0, 0)))
            entry = play_round(self._run, shape, available, talk_in, self._randomness, self._test)
            self._on_attempt(entry)
            failures = failures + 1 if entry["outcome"] == "failed" else 0
            if failures >= MAX_FAILURES_IN_A_ROW:
                raise VeilfedError(
                    f"Round {entry['round']} failed {failures} times in a row. {entry['reason']}"
                )
        self.end(
            f"a round needs {needed} sites that take part and have budget left, "
            f"and there remained {len(self._active())}"
        )
        return self._finish(link, talk_in((self.rounds_done, 0)), more)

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

    def _active(self) -> list[str]:
        share = shape.share if (shape := self._next()) else None
        return [site for site, member in self.members.items() if member.can_afford(share)]

    def _available(self, link: Link, talk: Conversation) -> list[str]:
        """Wait until a round can start, and return the sites that could join it."""
        active, needed, wait = (
            self._active(),
            self._job.terms.quorum.min_sites,
            self._patience.quorum,
        )
        if self._run.protection.set_up(
            talk, lambda site: site in link.wait_for({site}.issubset, wait)
        ):
            self._run.save()
        connected = link.wait_for(lambda sites: len(sites.intersection(active)) >= needed, wait)
        available = [site for site in active if site in connected]
        if len(available) < needed:
            raise VeilfedError(
                f"Only {len(available)} sites are connected, and a round needs {needed}. The run "
                f"stopped after round {self.rounds_done}; the same command takes it up again, and "
                "--end-now hands out the model as it is."
            )
        return available

    def _finish(
        self, link: Link, talk: Conversation, more: Callable[[Summary], Summary]
    ) -> Summary:
        """Safe to repeat, so that a site that was away at the end can still get its result."""
        job, run, rounds, final = (
            self._job,
            self._run,
            self.rounds_done,
            self._run.protection.final(),
        )
        if final is not None and not self._folder.result.exists():
            job.workload.save(Outcome(rounds, final), self._folder)
        self._hand_out(link, talk)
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
            "without_model": self._unclosed(),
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

    def _hand_out(self, link: Link, talk: Conversation) -> None:
        """Give the result to each site as soon as it is there, until all have it or time is up."""
        payload, tries = self._run.protection.payload(final=True), Counter[str]()
        deadline = time.monotonic() + self._patience.gather

        def message(site: str) -> wire.Finish:
            return wire.Finish(reason=self._run.ending, briefing=self._run.briefing(site))

        while waiting := {s for s in self._unclosed() if tries[s] < MAX_FAILURES_IN_A_ROW}:
            left = max(0.0, deadline - time.monotonic())
            present = sorted(waiting & link.wait_for(lambda sites: bool(sites & waiting), left))
            if not present:
                break
            talk.ask(present, Step.FINISH, message, lambda *_: None, payload)
            tries.update(present)

    def _unclosed(self) -> list[str]:
        return [site for site, member in self.members.items() if member.is_open]

    def _test(self, rounds_done: int) -> Metrics | None:
        plan = self._job.plan
        due = rounds_done == plan.rounds or rounds_done % plan.training.evaluate_every == 0
        final = self._run.protection.final() if due and self._evaluate else None
        return self._evaluate(final["model"]) if self._evaluate and final else None
