"""Where replies wait between their first byte and their turn.

Sites upload at the same time, so a frozen one blocks nobody, and a reply counts only once it is
whole. Beyond a fixed allowance they wait on disk, so memory does not grow with their number.
"""

import io
import tempfile
import threading
from pathlib import Path
from typing import BinaryIO

MEMORY_ALLOWANCE_BYTES = 16 * 1024 * 1024


class Uploads:
    """The payloads of one exchange."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._allowance = MEMORY_ALLOWANCE_BYTES
        self._buffer = bytearray()

    def open(self, size: int) -> BinaryIO:
        with self._lock:
            if size <= self._allowance:
                self._allowance -= size
                return io.BytesIO()
        # The file has no name, so a killed coordinator leaves nothing behind.
        return tempfile.TemporaryFile(dir=self._folder)

    def take(self, file: BinaryIO) -> memoryview:
        """Close a whole upload and return its bytes, which the next call overwrites."""
        with file:
            size = file.tell()
            if size > len(self._buffer):
                self._buffer = bytearray(size)
            payload = memoryview(self._buffer)[:size]
            file.seek(0)
            file.readinto(payload)  # type: ignore[attr-defined]
        return payload
