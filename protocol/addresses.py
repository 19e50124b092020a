"""Network addresses as people type them."""

import base64
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import SplitResult, unquote, urlsplit

from protocol.errors import ProtocolError

_HOST = re.compile(
    r"[A-Za-z0-9_-]{1,63}(\.[A-Za-z0-9_-]{1,63}){0,30}\.?|[0-9A-Fa-f:.]*:[0-9A-Fa-f:.]*"
)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        parts = _split(f"//{text}")
        if parts is None or "@" in text or parts.path:
            raise ProtocolError(
                f"{text[:100]!r} is not an address. Write HOST:PORT, "
                "like fl.example.org:8443 or [::1]:8443."
            )
        return cls(str(parts.hostname), parts.port or 0)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Proxy:
    """An HTTP CONNECT proxy."""

    address: Address
    authorization: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        parts = _split(url)
        if parts is None or parts.scheme != "http" or parts.path not in ("", "/"):
            # The text may hold a password, so it is not repeated.
            raise ProtocolError(
                "Write the proxy as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT."
            )
        address = Address(str(parts.hostname), parts.port or 0)
        if parts.username is None:
            return cls(address)
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        return cls(address, f"Basic {base64.b64encode(login.encode()).decode()}")


def _split(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        whole = parts.port is not None and _HOST.fullmatch(parts.hostname or "")
    except ValueError:
        return None
    return parts if whole and not parts.query and not parts.fragment else None
