"""What a coordinator has heard in its open attempt, synced before each request that follows.

The file is a row of parts, each after its length and checksum: changes to a `Journal` message,
which protobuf merges, and once the masked total. A part that a crash tore was never acted on.
"""

import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from google.protobuf.message import DecodeError

from dp.ledger import sync_file, sync_folder
from protocol import rounds_pb2 as wire
from protocol.settings import PROTOCOL_VERSION
from veilfed.errors import VeilfedError
from veilfed.federation.steps import Payload

_START = struct.Struct("<?QI")  # whether it is the total, its length, and its CRC-32


class Journal:
    def __init__(self, path: Path, when: tuple[int, int], chances: Mapping[str, float]) -> None:
        self._path, self.when, self.chances = path, when, dict(chances)
        self.earlier, self.earlier_total = wire.Journal(), memoryview(b"")  # from before a restart
        self.news = wire.Journal(protocol=PROTOCOL_VERSION, round=when[0], attempt=when[1])
        self.news.cohort[:], self.news.chances[:] = chances, chances.values()
        self._total: Payload = b""
        self._size = 0

    @classmethod
    def find(cls, path: Path, when: tuple[int, int]) -> Self | None:
        """Without one, the round is tried afresh."""
        content = memoryview(path.read_bytes() if path.exists() else b"")
        record, total, size = wire.Journal(), content[:0], 0
        while (start := size + _START.size) <= len(content):
            is_total, length, checksum = _START.unpack_from(content, size)
            part = content[start : start + length]
            if not length or (len(part), zlib.crc32(part)) != (length, checksum):
                break
            if is_total:
                total = part
            else:
                try:
                    record.MergeFromString(part)
                except DecodeError:
                    return None
            size = start + length
        if (record.protocol, record.round, record.attempt) != (PROTOCOL_VERSION, *when):
            return None
        found = cls(path, when, dict(zip(record.cohort, record.chances, strict=False)))
        found.earlier, found.earlier_total, found._size = record, total, size
        found.news.Clear()
        return found

    @property
    def staying(self) -> set[str]:
        """The sites that had not dropped out before the restart."""
        return self.chances.keys() - self.earlier.dropped.keys()

    def keep_total(self, total: Payload) -> None:
        """A site keeps its upload only until the next step. `total` must last until `sync`."""
        self._total = total

    def sync(self) -> None:
        # The total comes first, so that no uploads are on record without it.
        parts = [(True, self._total), (False, self.news.SerializeToString())]
        try:
            new = not self._path.exists()
            with self._path.open("ab") as file:
                file.truncate(self._size)
                for is_total, part in (each for each in parts if len(each[1])):
                    self._size += file.write(_START.pack(is_total, len(part), zlib.crc32(part)))
                    self._size += file.write(part)
                file.flush()
                sync_file(file.fileno())
            if new:
                sync_folder(self._path.parent)
        except OSError as error:
            raise VeilfedError(f"Cannot write {self._path}: {error.strerror}.") from None
        self._total = b""
        self.news.Clear()
