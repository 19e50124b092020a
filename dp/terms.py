"""What one site may release in one run, fixed before the run starts."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from dp import accountant
from dp.accountant import Release
from dp.mechanism import Mechanism


@dataclass(frozen=True)
class Terms:
    """At most `cap` releases, each of at most `steps` runs of the training mechanism.

    The releases in `validate_at`, counted from 1, may also run the validation mechanism. With none
    listed, the first may, and then every `validate_every`-th. If that mechanism reads training
    records, the two add up.

    Where a release is one sum over all units, it may take any *share* of the budget in place of
    1 / `cap`. Squared Gaussian shifts add up, however each was chosen (Smith and Thakurta, 2022).
    """

    delta: float
    cap: int
    train: Mechanism
    steps: int
    validation: Mechanism | None = None
    validate_every: int = 1
    validate_at: tuple[int, ...] = ()

    @property
    def private(self) -> bool:
        return self.train.noise_multiplier > 0

    @property
    def validation_cap(self) -> int:
        return self.validations_in(self.cap)

    def validations_in(self, releases: int) -> int:
        """The runs of the validation mechanism that the first so many releases may make."""
        listed = sum(number <= releases for number in self.validate_at)
        scored = listed if self.validate_at else math.ceil(releases / self.validate_every)
        return scored if self.validation else 0

    def validates_after(self, releases: int) -> bool:
        return self.validations_in(releases + 1) > self.validations_in(releases)

    @property
    def guarantee(self) -> float | None:
        """The epsilon at the cap, or None without privacy."""
        return self.epsilon_after(self.cap * self.steps, self.validation_cap)

    @property
    def at_cap(self) -> list[Release]:
        """The most that the run may release. Without privacy, no release describes that."""
        return self.releases(self.cap * self.steps, self.validation_cap) if self.private else []

    @property
    def fallback_guarantee(self) -> float | None:
        """The epsilon at the cap if only this site's own share of the noise stays secret."""
        if not self.private or self.train.noise_shares == 1:
            return None
        alone = [self.train.release_alone(self.cap * self.steps)]
        return accountant.epsilon(alone + self.releases(0, self.validation_cap), self.delta)

    def alone(self, releases: Iterable[Release]) -> list[Release]:
        """What these come to if only this site's own share of the noise stays secret."""
        scores, own = self.validation and self.validation.release(0), self.train.noise_shares**-0.5
        return [
            release
            if replace(release, steps=0) == scores
            else replace(release, noise_multiplier=release.noise_multiplier * own)
            for release in releases
        ]

    def train_at(self, share: float | None) -> Mechanism:
        if share is None:
            return self.train
        noise = self.train.noise_multiplier / math.sqrt(share * self.cap)
        return replace(self.train, noise_multiplier=noise)

    def events(
        self, train_steps: int, validations: int, share: float | None = None
    ) -> list[dict[str, Any]]:
        counted = ((self.train_at(share), train_steps), (self.validation, validations))
        return [mechanism.event(steps) for mechanism, steps in counted if mechanism and steps]

    def counted(self, events: list[dict[str, Any]], share: float | None) -> tuple[int, int] | None:
        """The inverse of `events`, or None if these are not the approved mechanisms."""
        steps = [event["steps"] for event in events]
        readings = [(sum(steps[:split]), sum(steps[split:])) for split in (1, 0)]
        return next((both for both in readings if events == self.events(*both, share)), None)

    def releases(self, train_steps: int, validations: int) -> list[Release]:
        return [Release(**event) for event in self.events(train_steps, validations)]

    def epsilon_after(self, train_steps: int, validations: int) -> float | None:
        if not self.private:
            return None
        return accountant.epsilon(self.releases(train_steps, validations), self.delta)

    def to_fields(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        validation = fields["validation"] and Mechanism(**fields["validation"])
        typed: dict[str, Any] = {"train": Mechanism(**fields["train"]), "validation": validation}
        typed["validate_at"] = tuple(fields.get("validate_at", ()))
        return cls(**fields | typed)
