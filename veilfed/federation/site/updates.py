"""When a site computes its vector: once it is announced, or ahead in asynchronous rounds."""

import numpy as np

from secure_agg.errors import PeerError
from veilfed.federation.ancestry import digest_of
from veilfed.federation.attempt import Attempt, serial_after
from veilfed.federation.noise.local import LocalNoise
from veilfed.federation.site.parts import SiteParts, refusing
from veilfed.federation.steps import Message
from veilfed.federation.weights import Weights, signal_fields
from veilfed.workloads.base import Contribution, Turn


class FreshUpdates:
    def __init__(self, site: SiteParts) -> None:
        self._site = site

    def train(self, round_number: int, asked: Message) -> None:
        raise PeerError("This run has no asynchronous rounds.")

    def check_open(self, when: tuple[int, int]) -> None:
        with refusing():
            self._site.gate.check_open(when)

    def digest(self, round_number: int, announced: Message) -> bytes:
        """Of the announced state, for the attempt's binding."""
        return digest_of(announced.payload)

    def vector(self, turn: Turn, attempt: Attempt, weights: Weights) -> np.ndarray:
        site = self._site
        with site.release(turn, attempt.share) as spend:
            spend.declare(binding=attempt.binding.hex())
            return site.job.noise.vector(site.work, spend, turn, attempt, weights)


class HeldUpdates(FreshUpdates):
    """A noised update waits in memory for the one sum that it will enter."""

    def __init__(self, site: SiteParts) -> None:
        super().__init__(site)
        assert isinstance(site.job.noise, LocalNoise)
        self._noise = site.job.noise
        self._held: Contribution | None = None

    def train(self, round_number: int, asked: Message) -> None:
        """Asked again, as by a coordinator that restarted, a site keeps the update that it has."""
        if self._held:
            return
        site, (briefing, payload) = self._site, asked
        when = serial_after(site.gate.entered, round_number)
        site.check_serial(when)
        head = site.history.check(site.job, briefing.ancestry, round_number, payload)
        turn = site.turn(when, site.read_state(briefing, payload, round_number - 1), briefing, {})
        with site.release(turn, None, history=head.hex()) as spend, np.errstate(all="ignore"):
            update, signals = self._noise.contribution(site.work, spend, turn)
            spend.declare(**signal_fields(site.job.workload, signals))
        self._held = update

    def check_open(self, when: tuple[int, int]) -> None:
        if not self._held:
            raise PeerError(f"{self._site.name} holds no update.")
        with refusing():
            self._site.gate.check_upload(when)

    def digest(self, round_number: int, announced: Message) -> bytes:
        shown = announced.content.briefing.ancestry
        return self._site.history.check(self._site.job, shown, round_number, announced.payload)

    def vector(self, turn: Turn, attempt: Attempt, weights: Weights) -> np.ndarray:
        site = self._site
        self.check_open(attempt.when)
        fields, weight = weights.derive(site.name, {}, attempt.round - site.gate.entered[0])
        update, self._held = self._held, None
        assert update
        bound = {"binding": attempt.binding.hex(), "history": attempt.state.hex()}
        site.remember(site.gate.upload(attempt.when, **bound, **fields))
        vector = self._noise.encode(site.work, turn, attempt, update, weight)
        turn.memory.save()
        return vector


def updates_for(site: SiteParts) -> FreshUpdates:
    return (HeldUpdates if site.job.terms.asynchronous else FreshUpdates)(site)
