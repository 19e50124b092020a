"""Reading a signed file for an audit: up to its first fault, which is noted and not raised."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dp.errors import LedgerError
from dp.ledger import EMPTY_HEAD, Chain, Entry, LineError, Verify, sized_lines
from veilfed.audit.findings import Finding


class SignedFile:
    """`heads[n]` is the file's head when it had n lines, as far as its lines verify."""

    def __init__(self, party: str, path: Path, verify: Verify, run: str) -> None:
        self.party, self.path, self._verify, self._run = party, path, verify, run
        self.heads = [EMPTY_HEAD]
        self.problems: list[Finding] = []
        self.torn = False

    @property
    def length(self) -> int:
        return len(self.heads) - 1

    def entries(self, form: TypeAdapter[Any]) -> Iterator[tuple[Any, Entry]]:
        """Each entry as the schema reads it, and as it was written."""
        if not self.path.exists():
            return
        chain, size = Chain(self.path, self._verify), 0
        try:
            for line, taken in sized_lines(self.path):
                entry = form.validate_python(written := chain.follow(line))
                if entry.ledger != self._run:
                    raise LineError(self.path, chain.length, "it is a line of another run")
                self.heads.append(chain.head)
                size += taken
                yield entry, written
            self.torn = self.path.stat().st_size > size
            return
        except LineError as error:
            reason = error.reason
        except ValidationError as error:
            fault = error.errors()[0]
            field = ".".join(map(str, fault["loc"][1:])) or "kind"
            reason = f"it is signed, but its {field} is not valid: {fault['msg'][:200]}"
        except LedgerError as error:
            reason = str(error)
        self.report(self.length + 1, reason)

    def report(self, line: int | None, reason: str) -> None:
        place = f"{self.path}, line {line}" if line else str(self.path)
        self.problems.append(Finding(self.party, place, reason.rstrip(".") + "."))

    def fall_short(self, evidence: str) -> None:
        """Report, as the file's only fault, that it lacks something known to have happened."""
        if not self.problems:
            if self.path.exists():
                self.report(self.length + 1, f"the file was cut here, since {evidence}")
            else:
                self.report(None, f"the file was deleted, since {evidence}")
