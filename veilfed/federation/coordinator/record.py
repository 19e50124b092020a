"""What a coordinator keeps of a run, and resumes from: its log, the ledgers and a checkpoint."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
import safetensors.numpy

from dp.ledger import Entry
from protocol import rounds_pb2 as wire
from protocol.keys import Identity
from veilfed.agreement.entries import open_log
from veilfed.agreement.files import write_atomically
from veilfed.agreement.run_folder import RunFolder
from veilfed.errors import VeilfedError
from veilfed.federation.ancestry import KeptHistory
from veilfed.federation.attempt import serial_after
from veilfed.federation.job import Job
from veilfed.federation.journal import Journal
from veilfed.federation.members import Member
from veilfed.federation.protection import protection_for
from veilfed.federation.protection.base import Summing

FORMAT_VERSION = "1"


@dataclass
class Checkpoint:
    """One file, replaced whole after each round."""

    rounds_done: int = 0
    # By site, the last attempt whose sum held its vector.
    counted: dict[str, list[int]] = field(default_factory=dict)
    # The last round's log entry, in case a crash comes before it is logged.
    record: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path, stored: dict[str, bytes]) -> None:
        arrays = {key: np.frombuffer(value, np.uint8) for key, value in stored.items()}
        metadata = {"version": FORMAT_VERSION, "progress": json.dumps(vars(self))}
        write_atomically(path, safetensors.numpy.save(arrays, metadata))

    @classmethod
    def load(cls, path: Path) -> tuple[Self, dict[str, bytes]]:
        if not path.exists():
            return cls(), {}
        try:
            with safetensors.safe_open(path, "numpy") as file:
                if file.metadata()["version"] != FORMAT_VERSION:
                    raise VeilfedError(f"{path} is from a newer veilfed. Upgrade veilfed.")
                stored = {key: file.get_tensor(key).tobytes() for key in file.keys()}  # noqa: SIM118
                return cls(**json.loads(file.metadata()["progress"])), stored
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise VeilfedError(f"{path} is damaged. Restore it from a backup.") from None


class RunRecord:
    def __init__(self, job: Job, identity: Identity, folder: RunFolder) -> None:
        protection = protection_for(job)
        self.job, self.folder = job, folder
        folder.open_for(job.agreement)
        self.members = {site: Member(job, site, folder) for site in job.terms.sizes}
        self.progress, stored = Checkpoint.load(folder.checkpoint)
        self._history = KeptHistory(stored.pop("history", b"")) if job.terms.asynchronous else None
        self.protection = protection.coordinator_end(job, stored)
        self.log = open_log(job.agreement, identity, folder)
        self.failed_attempts, self.ending, self._begun = 0, "", (0, 0)
        self.waiting_for: list[str] = []
        # A simulation is never resumed, since its seed repeats it.
        self.resumes = not job.agreement.simulated
        self.unfinished: Journal | None = None
        self._resume()

    def next_serial(self) -> tuple[int, int]:
        return serial_after(self._begun, self.progress.rounds_done + 1)

    def begin_attempt(self, when: tuple[int, int]) -> None:
        """Logged first: sites never enter an attempt twice, so a restart must know of it."""
        if when != self._begun:
            self.log.append("begin", round=when[0], attempt=when[1])
        self._begun, self.unfinished = when, None

    def bound_state(self, state_digest: bytes) -> bytes:
        return self._history.head(state_digest) if self._history else state_digest

    def add_state(self, state_digest: bytes, uploads: dict[str, bytes]) -> None:
        if self._history:
            self._history.add(state_digest, uploads)

    def note_withdrawal(self, site: str, notice: bytes) -> bool:
        """Says whether this is news."""
        news = self.members[site].is_open
        if news:
            rounds = self.progress.rounds_done
            self.log.append("withdrawal", site=site, notice=notice.hex(), rounds=rounds)
            self.members[site].withdrawn = True
        return news

    def end_attempt(self, summing: Summing, fields: dict[str, Any]) -> Entry:
        talk = summing.talk
        cohort = [self.members[site] for site in summing.cohort]
        fields = {"round": self._begun[0], "attempt": self._begun[1], **fields} | {
            "chances": summing.chances,
            "dropped": talk.dropped,
            "epsilons": {member.name: member.epsilon for member in cohort},
            "heads": {member.name: member.head for member in cohort},
            "bytes_up": talk.bytes_up,
            "bytes_down": talk.bytes_down,
        }
        if fields["outcome"] == "done":
            self.progress.rounds_done, self.progress.record = self._begun[0], fields
            self.progress.counted |= {site: list(self._begun) for site in fields["weights"]}
            self.save()
        else:
            self.failed_attempts += 1
        return self.log.append("attempt", **fields)

    def briefing(self, site: str) -> wire.Briefing:
        briefing = self.protection.briefing(site)
        briefing.counted_round, briefing.counted_attempt = self.progress.counted.get(site, (0, 0))
        if self._history:
            briefing.ancestry.CopyFrom(self._history.since(self.members[site].entered[0]))
        return briefing

    def full_briefing(self, site: str) -> wire.Briefing:
        """For a step outside an attempt, which no opening has come before."""
        briefing = self.briefing(site)
        briefing.sketch[:] = self.job.workload.sketch
        return briefing

    def save(self) -> None:
        if self.resumes:
            history = {"history": self._history.stored()} if self._history else {}
            self.progress.save(self.folder.checkpoint, self.protection.stored() | history)

    def _resume(self) -> None:
        logged, ended = 0, (0, 0)
        for entry in self.log.entries():
            if entry["kind"] == "attempt":
                ended = entry["round"], entry["attempt"]
            if entry["kind"] == "begin":
                self._begun = entry["round"], entry["attempt"]
            elif entry["kind"] == "attempt" and entry["outcome"] == "done":
                logged = entry["round"]
            elif entry["kind"] == "attempt":
                self.failed_attempts += 1
            elif entry["kind"] == "withdrawal":
                self.members[entry["site"]].withdrawn = True
            elif entry["kind"] == "end":
                self.ending = entry["reason"]
        if logged > self.progress.rounds_done:
            raise VeilfedError(
                f"{self.folder.checkpoint} is missing or older than the log, which shows round "
                f"{logged} done. Put the newest one back, or start a new run."
            )
        if logged < self.progress.rounds_done:
            self.log.append("attempt", **self.progress.record)
        elif ended != self._begun:
            self.unfinished = Journal.find(self.folder.journal, self._begun)
