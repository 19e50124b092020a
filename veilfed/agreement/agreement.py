"""What a site approves: one digest over the plan, the roster and the files that the plan names."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from protocol.roster import Roster
from veilfed.plan.as_study import stored_text
from veilfed.plan.defaults import with_defaults
from veilfed.plan.plan import Plan


@dataclass(frozen=True)
class Agreement:
    """The roster carries the run's nonce. Only a simulation has a seed.

    The digest covers the plan's text with every default written out, so a later release with other
    defaults or more keys still finds the same digest for a stored run.
    """

    plan_json: str
    roster: Roster
    files: Mapping[str, str]
    seed: int | None = None
    folder: Path = Path()

    @classmethod
    def create(
        cls, plan: Plan, roster: Roster, files: Mapping[str, str], seed: int | None = None
    ) -> Self:
        text = stored_text(with_defaults(plan, roster.sizes))
        return cls(text, roster, dict(files), seed, plan.folder)

    @cached_property
    def plan(self) -> Plan:
        tables = json.loads(self.plan_json)
        # 0.1.0 had no such key, and matched ids loosely.
        tables["task"] = {"id_matching": "loose", **tables["task"]}
        if tables.get("evaluation"):
            tables["evaluation"].setdefault("layout", 1)
        return Plan.model_validate({**tables, "folder": self.folder})

    @cached_property
    def digest(self) -> str:
        parts = [self.plan_json, self.roster.digest, sorted(self.files.items()), self.seed]
        return hashlib.sha256(b"veilfed agreement\0" + json.dumps(parts).encode()).hexdigest()

    @property
    def simulated(self) -> bool:
        return self.seed is not None

    @property
    def public_seed(self) -> int:
        """For what all parties must draw alike and none keeps secret, such as starting weights."""
        return int(self.roster.nonce[:15], 16) if self.seed is None else self.seed


def plan_digest(agreement: Agreement) -> str:
    """Names the plan with its defaults and pinned files, before there is a roster."""
    parts = [agreement.plan_json, sorted(agreement.files.items())]
    return hashlib.sha256(b"veilfed plan\0" + json.dumps(parts).encode()).hexdigest()
