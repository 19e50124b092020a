"""Simulated dropouts and stragglers."""

from collections.abc import Callable

from dp.randomness import Randomness
from protocol import rounds_pb2 as wire
from protocol.link import Packet
from veilfed.plan.simulation import SimulationPlan

MASKED_STEPS = ("announce", "key_list", "inbox", "survivors", "confirmations")
UNMASKED_STEPS = ("announce", "notes")
TRAINING_STEPS = ("inbox", "notes")


class Mishaps:
    """A dropout vanishes at a random step. A straggler gets through a random share of its work."""

    def __init__(self, plan: SimulationPlan, randomness: Randomness, masked: bool) -> None:
        self._plan, self._randomness = plan, randomness
        self._steps = MASKED_STEPS if masked else UNMASKED_STEPS

    def pace(self, round_number: int, attempt: int) -> float:
        if not self._plan.stragglers:
            return 1.0
        coin, share = self._randomness.derive("straggler", round_number, attempt).uniform(2)
        return float(share) if coin < self._plan.stragglers else 1.0

    def afflict(
        self, handle: Callable[[Packet], Packet], partial_work: bool
    ) -> Callable[[Packet], Packet | None]:
        """A straggler that may not hand in partial work pays for its update and misses the sum."""
        if not (self._plan.dropouts or self._plan.stragglers):
            return handle

        def unreliable(packet: Packet) -> Packet | None:
            request = wire.Request.FromString(packet.header)
            step, when = request.WhichOneof("step"), (request.round, request.attempt)
            coin, place = self._randomness.derive("dropout", *when).uniform(2)
            if coin < self._plan.dropouts and step == self._steps[int(place * len(self._steps))]:
                return None
            reply = handle(packet)
            late = step in TRAINING_STEPS and not partial_work and self.pace(*when) < 1
            return None if late else reply

        return unreliable
