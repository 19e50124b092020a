"""The options of `veilfed attack`, apart from the attacks so that its help needs no torch."""

from enum import StrEnum

from veilfed.errors import VeilfedError

CANARIES = 50_000
LEAST_CANARIES, MOST_CANARIES = 1_000, 5_000_000


class Attack(StrEnum):
    CANARIES = "canaries"
    MEMBERSHIP = "membership"
    INVERSION = "inversion"


class Unfit(VeilfedError):
    """An attack cannot run on this plan. Unless it was asked for by name, it is skipped."""

    def __init__(self, attack: Attack, reason: str) -> None:
        super().__init__(f"The attack '{attack}' does not fit this plan: {reason}.")
        self.reason = reason
