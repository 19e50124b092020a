"""A site's append-only record: one signed JSON object a line, each naming the hash of the last.

A line ends with `,"signature":"<hex>"}`. The signature covers `SIGNED_PREFIX` and the line without
that member, byte for byte, so checking one never depends on how JSON is written.
"""

import codecs
import errno
import hashlib
import json
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidSignature

from dp.errors import LedgerError, RestoredLedgerError

Entry = dict[str, Any]
Sign = Callable[[bytes], bytes]
# Takes a message and a signature, and raises `InvalidSignature` unless it holds.
Verify = Callable[[bytes, bytes], None]

VERSION = 1
# Keeps a ledger's signatures apart from all else that the same key signs.
SIGNED_PREFIX = b"veilfed ledger line\n"
EMPTY_HEAD = "0" * 64
MAX_LINE_BYTES = 2**20

_HEADER = {
    "version": int,
    "ledger": str,
    "index": int,
    "previous": str,
    "time": str,
    "software": str,
    "kind": str,
}
_SIGNATURE_START = b',"signature":"'
_SIGNATURE_END = re.compile(rb'((?:[0-9a-f]{2})+)"\}')
# How many of the newest lines can be found without reading the file from its start.
_RECENT_LINES = 256


class LineError(LedgerError):
    """A line that is not as its site wrote it. `number` counts from 1, as an editor does."""

    def __init__(self, path: Path, number: int, reason: str) -> None:
        super().__init__(path, number, reason)
        self.path, self.number, self.reason = path, number, reason

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}: {self.reason}."


def line_hash(line: bytes) -> str:
    """The head of a ledger whose last line this is."""
    return hashlib.sha256(line).hexdigest()


def read_lines(path: Path, offset: int = 0) -> Iterator[bytes]:
    """The file's whole lines, without their ends. A last line that a crash tore is left out."""
    return (line for line, _ in sized_lines(path, offset))


def sized_lines(path: Path, offset: int = 0) -> Iterator[tuple[bytes, int]]:
    """As `read_lines`, each with the bytes that it takes in the file.

    A copy made on Windows may have CRLF ends and a byte-order mark. Neither is part of a line.
    """
    mark = b"" if offset else codecs.BOM_UTF8
    try:
        with path.open("rb") as file:
            file.seek(offset)
            while (line := file.readline(MAX_LINE_BYTES + 1)).endswith(b"\n"):
                yield line[:-1].removesuffix(b"\r").removeprefix(mark), len(line)
                mark = b""
    except OSError as error:
        raise LedgerError(f"Cannot read {path}: {error.strerror}.") from error
    if len(line) > MAX_LINE_BYTES:
        raise LedgerError(f"{path} is no ledger: it has a line of over {MAX_LINE_BYTES:,} bytes.")


def signed_entry(line: bytes, verify: Verify) -> Entry:
    """Raises `InvalidSignature` unless the line's signature holds and it has an entry's form."""
    start, _, end = line.rpartition(_SIGNATURE_START)
    signature = _SIGNATURE_END.fullmatch(end)
    # A line must read back as it was written, so none may hold an end or start with a mark.
    if signature and len(line) <= MAX_LINE_BYTES and b"\n" not in line and line[:1] == b"{":
        verify(SIGNED_PREFIX + start + b"}", bytes.fromhex(signature[1].decode()))
        with suppress(ValueError, RecursionError):
            entry = json.loads(line)
            if all(type(entry.get(key)) is kind for key, kind in _HEADER.items()):
                return entry
    raise InvalidSignature


class Chain:
    """Follows a ledger's lines in order, and raises at the first that does not belong."""

    def __init__(self, path: Path, verify: Verify, length: int = 0, head: str = EMPTY_HEAD) -> None:
        self._path, self._verify = path, verify
        self.length, self.head = length, head

    def follow(self, line: bytes) -> Entry:
        try:
            entry = signed_entry(line, self._verify)
        except InvalidSignature:
            reason = "the signature does not hold, so it was edited or signed with another key"
            raise LineError(self._path, self.length + 1, reason) from None
        if entry["version"] != VERSION:
            reason = f"it has format {entry['version']}, and this software reads format {VERSION}"
        elif entry["index"] != self.length:
            reason = (
                f"it was written as line {entry['index'] + 1}, "
                "so lines were removed, repeated or reordered"
            )
        elif entry["previous"] != self.head:
            reason = "it does not follow the line before, so the two come from different histories"
        else:
            self.length, self.head = self.length + 1, line_hash(line)
            return entry
        raise LineError(self._path, self.length + 1, reason)


class _LedgerFile:
    """A verified ledger on disk. It keeps no file open, and its memory does not grow."""

    def __init__(self, path: Path, verify: Verify, *, sync: bool = True) -> None:
        """Only a simulation, which protects nobody, should turn `sync` off."""
        self.path, self._verify, self._sync = path, verify, sync
        self.length, self.head, self.last_line = 0, EMPTY_HEAD, b""
        self._size = 0
        self._offsets: deque[int] = deque(maxlen=_RECENT_LINES)
        if path.exists():
            chain = Chain(path, verify)
            for line, size in sized_lines(path):
                chain.follow(line)
                self._advance(line, size)
        # Bytes beyond the last whole line were never synced, so nothing left on their strength.
        self._torn = path.exists() and path.stat().st_size > self._size

    def entries(self) -> Iterator[Entry]:
        """Every entry, oldest first."""
        return (json.loads(line) for line in self._lines(0))

    def lines_from(self, index: int) -> list[bytes]:
        """The lines from `index` on, without their ends."""
        return list(self._lines(index))

    def _lines(self, index: int) -> Iterator[bytes]:
        count = self.length - max(index, 0)
        if count <= 0:
            return iter(())
        if count <= len(self._offsets):
            return islice(read_lines(self.path, self._offsets[-count]), count)
        return islice(read_lines(self.path), self.length - count, self.length)

    def _advance(self, line: bytes, size: int) -> None:
        self._offsets.append(self._size)
        self._size += size
        self.length, self.head, self.last_line = self.length + 1, line_hash(line), line

    def _write(self, lines: list[bytes]) -> None:
        try:
            if not self.length:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("r+b" if self.length else "ab", buffering=0) as file:
                if file.seek(0, os.SEEK_END) != self._size:
                    self._drop_torn_end()
                    file.seek(self._size)
                self._torn = True
                try:
                    rest = memoryview(b"\n".join(lines) + b"\n")
                    while rest:
                        rest = rest[file.write(rest) :]
                    if self._sync:
                        sync_file(file.fileno())
                        if not self.length:
                            sync_folder(self.path.parent)
                except OSError:
                    file.truncate(self._size)
                    raise
        except OSError as error:
            raise LedgerError(
                f"Cannot write to {self.path}: {error.strerror}. Nothing was added to it. "
                "Free some disk space or restore access to the file, then start again."
            ) from error
        self._torn = False
        for line in lines:
            self._advance(line, len(line) + 1)

    def _drop_torn_end(self) -> None:
        shorter = self.path.stat().st_size < self._size
        if shorter or not self._torn or any(read_lines(self.path, self._size)):
            raise LedgerError(
                f"{self.path} was changed by something else while in use. "
                "Stop any other process that uses it, then start again."
            )
        os.truncate(self.path, self._size)


class Ledger(_LedgerFile):
    """The ledger as its site writes it. Opening verifies every line; a missing file is empty.

    One key signs many ledgers, so each line carries its ledger's `name`, such as a run's digest.
    `schema` raises for an entry that its readers would not accept.
    """

    def __init__(
        self,
        path: Path,
        sign: Sign,
        verify: Verify,
        software: str,
        *,
        name: str,
        sync: bool = True,
        schema: Callable[[Entry], object] = lambda entry: None,
    ) -> None:
        super().__init__(path, verify, sync=sync)
        self._sign, self._software, self._name, self._schema = sign, software, name, schema
        if self.length and json.loads(self.last_line)["ledger"] != name:
            raise LedgerError(f"{path} is the ledger of another run. Put the right one back.")

    def append(self, kind: str, **fields: Any) -> Entry:
        """Add an entry. It is on the disk when this returns, and absent when this raises."""
        if reserved := fields.keys() & {*_HEADER, "signature"}:
            raise ValueError(f"The ledger sets these fields itself: {sorted(reserved)}")
        entry = {
            "version": VERSION,
            "ledger": self._name,
            "index": self.length,
            "previous": self.head,
            # A finer clock would record how long training took, which follows the batch's size.
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "software": self._software,
            "kind": kind,
            **fields,
        }
        body = json.dumps(entry, separators=(",", ":"), allow_nan=False).encode()
        entry["signature"] = self._sign(SIGNED_PREFIX + body).hex()
        line = body[:-1] + _SIGNATURE_START + entry["signature"].encode() + b'"}'
        if len(line) > MAX_LINE_BYTES:
            raise LedgerError(f"An entry of {self.path} may hold {MAX_LINE_BYTES:,} bytes at most.")
        self._schema(entry)
        self._write([line])
        return entry

    def check_shown(self, line: bytes) -> int:
        """How many lines a peer holds that shows this one. Raises if we signed it and lack it.

        A line that we did not sign, or signed in another ledger, proves nothing, and gives 0.
        """
        if line == self.last_line:
            return self.length
        try:
            entry = signed_entry(line, self._verify)
        except InvalidSignature:
            return 0
        if entry["ledger"] != self._name:
            return 0
        if next(self._lines(entry["index"]), None) != line:
            raise RestoredLedgerError(
                f"{self.path} lacks a line {entry['index'] + 1} that this site signed at "
                f"{entry['time']}, so it was cut or restored from an older copy and no longer "
                "covers all that left the site. Put the newest ledger back, or leave this run."
            )
        return entry["index"] + 1


class LedgerCopy(_LedgerFile):
    """Another party's copy of a site's ledger, which takes only lines that continue it."""

    def extend(self, lines: Iterable[bytes]) -> list[Entry]:
        """Verify and add all of the lines, or none. Return their entries."""
        lines = list(lines)
        chain = Chain(self.path, self._verify, self.length, self.head)
        entries = [chain.follow(line) for line in lines]
        if lines:
            self._write(lines)
        return entries


def sync_file(descriptor: int) -> None:
    """On macOS `fsync` stops at the drive's cache. Only network shares lack the full sync."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise


def sync_folder(folder: Path) -> None:
    """Make a new file's name durable. Windows cannot open a folder, and journals names itself."""
    if os.name != "nt":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync_file(descriptor)
        finally:
            os.close(descriptor)
