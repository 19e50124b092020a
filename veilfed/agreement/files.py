"""Writing files so that a crash leaves the old content or the new, never a part."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from dp.ledger import sync_file, sync_folder
from veilfed.errors import VeilfedError

MAX_JSON_BYTES = 64 * 2**20


def write_atomically(path: Path, content: bytes | memoryview | str, private: bool = False) -> None:
    """Replace the file and sync it. Only its owner can read a private one."""
    draft = path.with_name(path.name + ".part")
    mode = 0o600 if private else 0o666
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            sync_file(file.fileno())
        draft.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise VeilfedError(f"Cannot write {path}: {error.strerror}.") from None


def write_json(path: Path, content: dict[str, Any], private: bool = False) -> None:
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False) + "\n", private)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise VeilfedError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise VeilfedError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise VeilfedError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path, version: int = 1) -> dict[str, Any]:
    """Read one of our own JSON files, which all carry a format version."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise VeilfedError(f"{path} is damaged: {error}.") from None
    if not isinstance(content, dict) or "version" not in content:
        raise VeilfedError(f"{path} is damaged: it names no format version.")
    if content["version"] != version:
        raise VeilfedError(
            f"{path} has format version {content['version']!r:.20}, and this veilfed reads "
            f"version {version}. Upgrade veilfed."
        )
    return content


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise VeilfedError(f"Cannot read {path}: {error.strerror}.") from None
