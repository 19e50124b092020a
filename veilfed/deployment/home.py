"""A party's home folder: its keys, its lifetime account and a folder for each run."""

import getpass
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import platformdirs
from filelock import FileLock, Timeout

from dp.account import Account, Balance
from protocol.keys import Identity, verify_signature
from protocol.roster import Roster
from veilfed import SOFTWARE
from veilfed.agreement.account_coverage import covering_balance
from veilfed.agreement.decisions import Decisions
from veilfed.agreement.home_folder import HomeFolder
from veilfed.agreement.run_folder import RunFolder
from veilfed.errors import VeilfedError

HOME_VARIABLE = "VEILFED_HOME"
LOCK_FILE = "running.lock"
# Long enough to outlast `status`, which takes the lock for an instant to see if it is free.
LOCK_SECONDS = 1.0
MAX_NOTE_LENGTH = 1000

Place = Path | str


@dataclass(frozen=True)
class Home(HomeFolder):
    @classmethod
    def at(cls, place: Place | None = None) -> Self:
        """One fixed default, so that a site finds the same account from any working folder."""
        default = os.environ.get(HOME_VARIABLE) or platformdirs.user_data_dir("veilfed", False)
        return cls(Path(place or default).expanduser().absolute())

    @cached_property
    def identity(self) -> Identity:
        return Identity.load(self.path)

    def open_account(self) -> Account:
        return self._own_account

    @cached_property
    def _own_account(self) -> Account:
        return self.account_as(self.identity)

    def private_folder(self, digest: str) -> Path:
        """A run's secrets. They lie apart, so that the run's folder can go to an auditor."""
        folder = self.path / "private" / self.run(digest).path.name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def count_overrun(self, digest: str) -> None:
        """The count depends on records, so it is kept among the secrets: one byte for each."""
        with suppress(OSError), (self.private_folder(digest) / "overruns").open("ab") as file:
            file.write(b".")

    def overruns(self, digest: str) -> int:
        path = self.path / "private" / self.run(digest).path.name / "overruns"
        return path.stat().st_size if path.exists() else 0

    def begun_run(self, roster: Roster) -> RunFolder | None:
        """The folder of the run that this site approved with this roster."""
        runs = self.open_account().balance().runs if self.account.exists() else {}
        return self.run(runs[roster.nonce].run) if roster.nonce in runs else None

    def account_as(self, identity: Identity) -> Account:
        key = identity.card.signing_key
        return Account(self.account, key, identity.sign, verify_signature, SOFTWARE)

    def checked_balance(self) -> Balance:
        """The balance, if it covers every spend in this home. Decide nothing on any other."""
        return covering_balance(self, self.identity.card, self.open_account().balance)

    def decisions(self) -> Decisions:
        """Of a site in a standing federation."""
        if self.identity and not (self.account.exists() or self.runs.exists()):
            raise VeilfedError(
                f"{self.path} holds the keys of {self.identity.name}, but no lifetime account. "
                "This is for a site: give its --home."
            )
        return Decisions.of(self.checked_balance())


@contextmanager
def running_in(folder: RunFolder) -> Iterator[None]:
    """Be the only process at work in this folder. The system frees the lock after a crash."""
    lock = FileLock(folder.path / LOCK_FILE)
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise VeilfedError(
            f"Another process is already running in {folder.path}. Stop it first."
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_running(folder: RunFolder) -> bool:
    if not (folder.path / LOCK_FILE).exists():
        return False
    try:
        with FileLock(folder.path / LOCK_FILE, timeout=LOCK_SECONDS / 10):
            return False
    except Timeout:
        return True


def person(by: str | None) -> str:
    """Whom to record for a decision: the name given, or else the login."""
    return checked_note("--by", getpass.getuser() if by is None else by)


def checked_note(option: str, note: str) -> str:
    if not note.strip() or len(note) > MAX_NOTE_LENGTH or not note.isprintable():
        raise VeilfedError(
            f"{option} goes on the record: give one line of 1 to {MAX_NOTE_LENGTH:,} characters."
        )
    return note
