"""What a site keeps between rounds, beside its ledger. It lives on disk and never leaves."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import safetensors
import safetensors.numpy

from dp.randomness import KEY_BYTES, Randomness
from veilfed.agreement.files import read_json, write_atomically, write_json
from veilfed.errors import VeilfedError

Arrays = dict[str, np.ndarray]

FORMAT_VERSION = 1
_GROUPS = ("strategy", "proposed", "personal", "site")


@dataclass
class Memory:
    """`proposed` becomes `strategy` once the coordinator says that its vector was counted."""

    path: Path
    strategy: Arrays = field(default_factory=dict)
    proposed: Arrays = field(default_factory=dict)
    personal: Arrays = field(default_factory=dict)
    site: Arrays = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> Self:
        memory = cls(folder / "memory.safetensors")
        if memory.path.exists():
            try:
                for key, array in safetensors.numpy.load(memory.path.read_bytes()).items():
                    group, _, name = key.partition("/")
                    getattr(memory, group)[name] = array
            except (safetensors.SafetensorError, AttributeError):
                raise VeilfedError(
                    f"{memory.path} is damaged. Delete it to go on without."
                ) from None
        return memory

    def save(self) -> None:
        arrays = {
            f"{group}/{name}": np.ascontiguousarray(array)
            for group in _GROUPS
            for name, array in getattr(self, group).items()
        }
        if arrays or self.path.exists():
            content = safetensors.numpy.save(arrays, {"version": str(FORMAT_VERSION)})
            write_atomically(self.path, content, private=True)

    def propose(self, arrays: Arrays, attempt: tuple[int, int]) -> None:
        self.proposed, self.site["proposed_in"] = arrays, np.array(attempt)

    def settle(self, counted: tuple[int, int]) -> None:
        if "proposed_in" in self.site and tuple(self.site.pop("proposed_in")) == counted:
            self.strategy = self.proposed
        self.proposed = {}


class ChangedData(VeilfedError):
    """A run that has spent something goes on only with the records that it began with."""


def validation_coins(folder: Path, data_digest: str, fresh: Randomness, spent: bool) -> Randomness:
    """The run's secret coins. Once anything is spent, neither they nor the data may change.

    Otherwise a record could be both trained and validated on, and would pay twice.
    """
    path = folder / "split.json"
    stored = read_json(path, FORMAT_VERSION) if path.exists() else {}
    if stored.get("data") != data_digest:
        if spent:
            fault = "The data is not what this run began with" if stored else f"{path} is missing"
            kind = ChangedData if stored else VeilfedError
            raise kind(f"{fault}. Restore it, or leave this run and approve a new one.")
        stored = {
            "version": FORMAT_VERSION,
            "data": data_digest,
            "key": fresh.bytes(KEY_BYTES).hex(),
        }
        write_json(path, stored, private=True)
    try:
        return Randomness(bytes.fromhex(stored["key"]))
    except (KeyError, TypeError, ValueError):
        raise VeilfedError(f"{path} is damaged. Restore it from a backup.") from None
