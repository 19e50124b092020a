"""The options of `veilfed attack`, apart from the attacks so that its help needs no torch."""

from enum import StrEnum

CANARIES = 50_000
LEAST_CANARIES, MOST_CANARIES = 1_000, 5_000_000


class Attack(StrEnum):
    CANARIES = "canaries"
    MEMBERSHIP = "membership"
    INVERSION = "inversion"
