"""Where a deployed party keeps its card, its lifetime account and its runs."""

from dataclasses import dataclass
from pathlib import Path

from veilfed.runs.folder import RunFolder


@dataclass(frozen=True)
class HomeFolder:
    path: Path

    @property
    def card(self) -> Path:
        return self.path / "card.json"

    @property
    def account(self) -> Path:
        return self.path / "account.jsonl"

    @property
    def runs(self) -> Path:
        return self.path / "runs"

    def run(self, digest: str) -> RunFolder:
        return RunFolder(self.runs / digest[:16])

    def last_spend_file(self, digest: str) -> Path:
        """Outside the run's folder, so that restoring that folder alone does not restore this."""
        return self.path / "last-spends" / digest[:16]

    @classmethod
    def around(cls, run: RunFolder) -> "HomeFolder | None":
        """The home that holds this run, if one does."""
        parent = run.path.resolve().parent
        home = cls(parent.parent)
        return home if parent == home.runs and home.card.is_file() else None
