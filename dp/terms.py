"""What one site may release in one run, fixed before the run starts."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from dp import accountant
from dp.accountant import Release
from dp.mechanism import Mechanism


@dataclass(frozen=True)
class Terms:
    """At most `cap` releases, each of at most `steps` runs of the training mechanism.

    The first release, and then every `validate_every`-th, may also run the validation mechanism.
    Where a release is one sum over all units, it may take any *share* of the budget in place of
    1 / `cap`. Squared Gaussian shifts add up, however each was chosen (Smith and Thakurta, 2022).
    """

    delta: float
    cap: int
    train: Mechanism
    steps: int
    validation: Mechanism | None = None
    validate_every: int = 1

    @property
    def private(self) -> bool:
        return self.train.noise_multiplier > 0

    @property
    def validation_cap(self) -> int:
        return math.ceil(self.cap / self.validate_every) if self.validation else 0

    @property
    def guarantee(self) -> float | None:
        """The epsilon at the cap, or None without privacy."""
        return self.epsilon_after(self.cap * self.steps, self.validation_cap)

    @property
    def fallback_guarantee(self) -> float | None:
        """The epsilon at the cap if only this site's own share of the noise stays secret."""
        if not self.private or self.train.noise_shares == 1:
            return None
        alone = [self.train.release_alone(self.cap * self.steps)]
        return accountant.epsilon(alone + self.releases(0, self.validation_cap), self.delta)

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
        return cls(**{**fields, "train": Mechanism(**fields["train"]), "validation": validation})
