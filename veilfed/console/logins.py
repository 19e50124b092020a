"""Who may use a home's console. Passwords are made here, so none is weak."""

import secrets
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from veilfed.agreement.files import read_json, write_json
from veilfed.deployment.home import Home, checked_note
from veilfed.errors import VeilfedError
from veilfed.text import listed

LOGINS_FILE = "console.json"
IDLE_SECONDS, LONGEST_SECONDS = 30 * 60, 12 * 3600
FAILURES_A_MINUTE = 10
# 20 of these hold 99 bits. None looks like another.
_LETTERS = "abcdefghjkmnpqrstuvwxyz23456789"


def new_login(home: Home, name: str) -> str:
    """Returns the password. An earlier one of that name ends, with its sessions."""
    groups = ("".join(secrets.choice(_LETTERS) for _ in range(5)) for _ in range(4))
    password, salt = "-".join(groups), secrets.token_bytes(16)
    login = {"salt": salt.hex(), "hash": _scrypt(salt).derive(password.encode()).hex()}
    _write(home, read_logins(home) | {checked_note("--login", name).strip(): login})
    return password


def remove_login(home: Home, name: str) -> None:
    if name not in (logins := read_logins(home)):
        raise VeilfedError(f"There is no login {name!r}. The logins are: {listed(logins)}.")
    _write(home, {other: login for other, login in logins.items() if other != name})


def read_logins(home: Home) -> dict[str, Any]:
    path = home.path / LOGINS_FILE
    return read_json(path)["logins"] if path.exists() else {}


@dataclass
class Visit:
    """A browser must show both secrets: `key` in the path, and `cookie`.

    Any server on this machine can be sent a cookie, whatever its port, but not one whose path it
    cannot guess. Nor can another page aim a form at that path.
    """

    name: str
    salt: str
    key: str = field(default_factory=lambda: secrets.token_urlsafe(16))
    cookie: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    began: float = field(default_factory=time.time)
    used: float = field(default_factory=time.time)
    message: str = ""

    def take_message(self) -> str:
        message, self.message = self.message, ""
        return message

    @property
    def has_expired(self) -> bool:
        now = time.time()
        return now - self.used > IDLE_SECONDS or now - self.began > LONGEST_SECONDS


class Visits:
    def __init__(self, home: Home) -> None:
        self._home, self._lock = home, threading.Lock()
        self._open: dict[str, Visit] = {}
        self._failures: deque[float] = deque(maxlen=FAILURES_A_MINUTE)

    def log_in(self, name: str, password: str) -> Visit:
        with self._lock:
            if len(self._failures) == FAILURES_A_MINUTE and self._failures[0] > time.time() - 60:
                raise VeilfedError("There were too many wrong passwords. Wait a minute.")
            logins = read_logins(self._home)
            known = next((n for n in logins if n.casefold() == name.strip().casefold()), "")
            login = logins.get(known, {"salt": "", "hash": ""})
            try:
                given = password.strip().encode(errors="replace")
                _scrypt(bytes.fromhex(login["salt"])).verify(given, bytes.fromhex(login["hash"]))
            except InvalidKey:
                self._failures.append(time.time())
                raise VeilfedError("The name or the password is wrong.") from None
            visit = Visit(known, login["salt"])
            self._open = {key: each for key, each in self._open.items() if not each.has_expired}
            self._open[visit.key] = visit
            return visit

    def find(self, key: str, cookie: str) -> Visit | None:
        visit = self._open.get(key)
        shown = cookie.encode(errors="replace")
        if (
            not visit
            or visit.has_expired
            or not secrets.compare_digest(visit.cookie.encode(), shown)
        ):
            return None
        if read_logins(self._home).get(visit.name, {}).get("salt") != visit.salt:
            return None
        visit.used = time.time()
        return visit

    def log_out(self, visit: Visit) -> None:
        with self._lock:
            self._open.pop(visit.key, None)


def _scrypt(salt: bytes) -> Scrypt:
    return Scrypt(salt, length=32, n=2**14, r=8, p=1)


def _write(home: Home, logins: dict[str, Any]) -> None:
    write_json(home.path / LOGINS_FILE, {"version": 1, "logins": logins}, private=True)
