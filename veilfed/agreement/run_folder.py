"""The run folder. A site's own folder for a run has the same shape, with its ledger alone."""

import hashlib
import hmac
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidSignature

from protocol.errors import ProtocolError
from protocol.keys import Identity
from protocol.roster import Roster
from veilfed import SOFTWARE
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.files import read_json, read_text, sha256_of, write_atomically, write_json
from veilfed.errors import VeilfedError

FORMAT_VERSION = 1


def keyed(digest: str, key: bytes | None) -> str:
    """With encryption, a plain digest would let the coordinator test a guess at the model."""
    return digest if key is None else hmac.digest(key, digest.encode(), "sha256").hex()


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def sums(self) -> Path:
        return self.path / "sums.safetensors"

    @property
    def result(self) -> Path:
        """The model, or a study's sums. 0.1.0 gave both the model's name."""
        return self.sums if self.sums.exists() and not self.model.exists() else self.model

    @property
    def model_key(self) -> Path:
        """With encryption, the key of the model's digest. Whoever may see the model may have it."""
        return self.path / "model.key"

    @property
    def log(self) -> Path:
        """The coordinator's signed record of each attempt, with the ledger heads that it saw."""
        return self.path / "coordinator.jsonl"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def journal(self) -> Path:
        """What the coordinator has heard in its open attempt."""
        return self.path / "attempt.journal"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def ledgers(self) -> Path:
        return self.path / "ledgers"

    @property
    def holds_run(self) -> bool:
        return (self.path / "run.json").is_file()

    def ledger(self, site: str) -> Path:
        return self.ledgers / f"{site}.jsonl"

    def site(self, site: str) -> "RunFolder":
        """Where a simulated site leaves the models that the coordinator does not have."""
        return RunFolder(self.path / "sites" / site)

    @property
    def delivered(self) -> "RunFolder":
        """Where an analyst keeps the result of an encrypted run, which a site has sent."""
        return RunFolder(self.path / "delivered")

    def file_digest(self, key: bytes | None = None) -> str | None:
        return keyed(sha256_of(self.result), key) if self.result.is_file() else None

    def find_result(self) -> Path | None:
        """This folder's own or, after an encrypted run, a site's."""
        folders = [self, self.delivered, *map(RunFolder, sorted(self.path.glob("sites/*")))]
        return next((folder.result for folder in folders if folder.result.is_file()), None)

    def personal_model(self, private: bool) -> Path:
        name = "personal" if private else "personal-NOT-FOR-SHARING"
        return self.path / f"{name}.safetensors"

    def check_unused(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise VeilfedError(
                f"The output folder {self.path} is already in use. Choose a new or empty one."
            )

    def open_for(self, agreement: Agreement) -> None:
        """Start this run here, or find it here already. Anything else is left untouched."""
        if self.holds_run:
            if self.read_agreement().digest != agreement.digest:
                raise VeilfedError(
                    f"The output folder {self.path} is already in use by another run, with a "
                    "different plan or roster. Choose a new folder."
                )
            return
        # A start that was cut short may have left these, and nothing else.
        ours = {"ledgers", "plan.json", "roster.json", "run.json"}
        cut_short = self.ledgers.is_dir() and not any(self.ledgers.iterdir())
        if not (cut_short and {p.name.removesuffix(".part") for p in self.path.iterdir()} <= ours):
            self.check_unused()
        try:
            self.ledgers.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise VeilfedError(f"Cannot make the folder {self.path}: {error.strerror}.") from None
        write_atomically(self.path / "plan.json", agreement.plan_json)
        write_atomically(self.path / "roster.json", agreement.roster.to_json())
        fields = {"digest": agreement.digest, "files": agreement.files, "seed": agreement.seed}
        write_json(
            self.path / "run.json", {"version": FORMAT_VERSION, "software": SOFTWARE, **fields}
        )

    def begun_by_this_release(self) -> bool:
        return read_json(self.path / "run.json", FORMAT_VERSION).get("software") == SOFTWARE

    def read_agreement(self) -> Agreement:
        if not self.holds_run:
            raise VeilfedError(f"{self.path} is not a run folder: it has no run.json.")
        run = read_json(self.path / "run.json", FORMAT_VERSION)
        try:
            roster = Roster.from_json(read_text(self.path / "roster.json"))
        except ProtocolError as error:
            raise VeilfedError(f"{self.path / 'roster.json'}: {error}") from None
        plan_json = read_text(self.path / "plan.json")
        files = run.get("files")
        agreement = (
            Agreement(plan_json, roster, files, run.get("seed"), self.path)
            if isinstance(files, dict)
            else None
        )
        if agreement is None or agreement.digest != run.get("digest"):
            raise VeilfedError(
                f"plan.json, roster.json or run.json in {self.path} changed after the run began."
            )
        try:
            _ = agreement.plan
        except (ValueError, TypeError, KeyError, RecursionError):
            raise VeilfedError(
                f"This veilfed cannot read plan.json in {self.path}. Upgrade veilfed."
            ) from None
        return agreement

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_json(self.summary, {"version": FORMAT_VERSION, **summary})

    def read_summary(self) -> dict[str, Any]:
        return read_json(self.summary, FORMAT_VERSION)


OWNER_FILE = "owner.json"


def open_own_folder(folder: RunFolder, agreement: Agreement, identity: Identity) -> None:
    folder.open_for(agreement)
    if folder_owner(folder, agreement) != identity.name:
        signature = identity.sign(_statement(agreement)).hex()
        mark = {"version": 1, "site": identity.name, "signature": signature}
        write_json(folder.path / OWNER_FILE, mark)


def folder_owner(folder: RunFolder, agreement: Agreement) -> str | None:
    """The site that has marked this folder, if one has. A coordinator never gets this signature."""
    try:
        mark = read_json(folder.path / OWNER_FILE)
        agreement.roster.verify(
            mark["site"], _statement(agreement), bytes.fromhex(mark["signature"])
        )
    except (VeilfedError, KeyError, TypeError, ValueError, InvalidSignature):
        return None
    return mark["site"]


def _statement(agreement: Agreement) -> bytes:
    return b"veilfed own folder\0" + agreement.digest.encode()


def result_digest(tensors: Mapping[str, np.ndarray], key: bytes | None = None) -> str:
    """Of the trained tensors or the sums alone, which every party has to the bit."""
    state = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        state.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        state.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    return keyed(state.hexdigest(), key)


def summary_digest(summary: Mapping[str, Any]) -> str:
    """The same for a summary as it is made and as it is read back."""
    return _digest({key: value for key, value in summary.items() if key != "version"})


def site_models_digest(folder: RunFolder) -> str | None:
    """One digest over all the models that simulated sites left in the folder."""
    paths = folder.path.glob("sites/*/*.safetensors")
    digests = {path.relative_to(folder.path).as_posix(): sha256_of(path) for path in paths}
    return _digest(digests) if digests else None


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
