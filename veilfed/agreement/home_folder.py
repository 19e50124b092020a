"""Where a deployed party keeps its card, its lifetime account and its runs."""

from dataclasses import dataclass
from pathlib import Path

from dp.account import Balance, read_balance
from protocol.keys import Card, verify_signature
from veilfed.agreement.files import read_text
from veilfed.agreement.run_folder import RunFolder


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

    def roster_file(self, digest: str) -> Path:
        """Of a standing federation. The account says which one the site has accepted."""
        return self.path / "rosters" / f"{digest[:32]}.json"

    def run(self, digest: str) -> RunFolder:
        return RunFolder(self.runs / digest[:16])

    def last_spend_file(self, digest: str) -> Path:
        """Outside the run's folder, so that restoring that folder alone does not restore this."""
        return self.path / "last-spends" / digest[:16]

    def last_spend_files(self) -> list[Path]:
        return sorted(path for path in self.path.glob("last-spends/*") if path.suffix != ".part")

    def set_aside(self, path: Path, successor: Card) -> None:
        """Keep a file that `recover` replaces."""
        path.rename(path.with_name(f"{path.name}.before-{successor.fingerprint[:8]}"))

    def old_accounts(self) -> list[Path]:
        return sorted(self.path.glob(f"{self.account.name}.before-*"))

    def read_card(self) -> Card:
        return Card.from_json(read_text(self.card))

    def read_balance(self) -> Balance:
        return read_balance(self.account, self.read_card().signing_key, verify_signature)

    @classmethod
    def around(cls, run: RunFolder) -> "HomeFolder | None":
        """The home that holds this run, if one does."""
        parent = run.path.resolve().parent
        home = cls(parent.parent)
        return home if parent == home.runs and home.card.is_file() else None
