"""Runs the attacks that fit a plan."""

import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from veilfed.attacks.canaries import CanaryAudit, audit_canaries
from veilfed.attacks.choices import (
    CANARIES,
    LEAST_CANARIES,
    MOST_CANARIES,
    Attack,
    Unfit,
)
from veilfed.attacks.inversion import InversionAttack, draw_picture, invert_updates
from veilfed.attacks.membership import MembershipAttack, infer_membership
from veilfed.attacks.study_canaries import audit_study
from veilfed.errors import VeilfedError
from veilfed.plan.loading import PlanSource, load_plan
from veilfed.simulation.simulation import Simulation


@dataclass
class Leakage:
    """An attack that was not run is None. `skipped` says why, if it did not fit the plan."""

    seed: int
    canaries: CanaryAudit | None = None
    membership: MembershipAttack | None = None
    inversion: InversionAttack | None = None
    skipped: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """The figures, without the images."""
        fields = asdict(self, dict_factory=lambda items: {k: v for k, v in items if k != "images"})
        if self.canaries:
            fields["canaries"]["holds"] = self.canaries.holds
        return {"version": 1, **fields}


def attack(
    plan: PlanSource,
    *,
    only: Collection[str] = (),
    canaries: int = CANARIES,
    picture: Path | str | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    model: Any = None,
    loss: Any = None,
    data: Any = None,
    test: Any = None,
    on_start: Callable[[str], None] = lambda name: None,
) -> Leakage:
    """Measure what a simulation of the plan leaks. The other arguments are those of `simulate`.

    `only` names attacks to run; by default, all that fit. `picture` is a PNG file to write.
    """
    for name in set(only) - set(Attack):
        raise VeilfedError(f"There is no attack {name!r}. Choose from {', '.join(Attack)}.")
    if not LEAST_CANARIES <= canaries <= MOST_CANARIES:
        raise VeilfedError(f"Give from {LEAST_CANARIES:,} to {MOST_CANARIES:,} canaries.")
    if picture is not None:
        _check_picture(Path(picture), only)
    plan, seed = load_plan(plan, overrides), secrets.randbits(48) if seed is None else seed
    if plan.study_table and not plan.study:
        raise VeilfedError(
            "This plan trains no model and has no [study], so there is nothing to attack."
        )
    original = Simulation(plan, seed=seed, model=model, loss=loss, data=data, test=test)
    runners: dict[Attack, Callable[[], Any]] = {
        # First, as it is the one that most often does not fit.
        Attack.INVERSION: lambda: invert_updates(original, seed, model, loss),
        Attack.CANARIES: lambda: audit_canaries(original, canaries, seed),
        Attack.MEMBERSHIP: lambda: infer_membership(original, seed, model, loss),
    }
    if plan.study or original.plan.model.name == "additive":
        reason = "a study trains no model" if plan.study else "it is written for neural networks"
        for name in (Attack.INVERSION, Attack.MEMBERSHIP):
            runners[name] = partial(_unfit, name, reason)
    if plan.study:
        runners[Attack.CANARIES] = lambda: audit_study(original, canaries, seed)
    leakage = Leakage(seed)
    for name, run in runners.items():
        if only and name not in only:
            continue
        on_start(name.value)
        try:
            setattr(leakage, name.value, run())
        except Unfit as unfit:
            if only or (picture and name is Attack.INVERSION):
                raise
            leakage.skipped[name.value] = unfit.reason
    if picture is not None and leakage.inversion:
        draw_picture(leakage.inversion, Path(picture))
    return leakage


def _unfit(name: Attack, reason: str) -> None:
    raise Unfit(name, reason)


def _check_picture(path: Path, only: Collection[str]) -> None:
    if only and Attack.INVERSION not in only:
        raise VeilfedError(
            "The picture comes from inversion. Add that attack, or drop the picture."
        )
    if path.suffix.lower() != ".png" or path.is_dir() or not path.parent.is_dir():
        raise VeilfedError(f"Cannot write {path}. Name a .png file in a folder that exists.")
