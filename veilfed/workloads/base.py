"""The seam between a round and what it is for. A round knows a workload by these classes alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dp.gate import Spend
from dp.randomness import Randomness
from feddaaw.standing import Standing
from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import RunTerms
from veilfed.data.records import Records
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.workloads.memory import Memory
from veilfed.workloads.pacing import Unpaced
from veilfed.workloads.weighting import BySize, Signals

# All that one round passes to the next, as named arrays.
State = dict[str, np.ndarray]
# What has this prefix in it is not sent to the sites.
SERVER = "server/"
Metrics = dict[str, float]


class Shape(NamedTuple):
    """The length of a round's values, and its share of the budget if that is not an equal one."""

    size: int
    share: float | None = None


@dataclass(frozen=True)
class Turn:
    """What a site knows when its turn to compute comes."""

    site: str
    round: int
    attempt: int
    state: State
    cohort: Mapping[str, Standing]  # the site's own alone, if it computes ahead of its sum
    memory: Memory
    randomness: Randomness
    pace: float  # the share of its steps that a slow site takes

    @property
    def standing(self) -> Standing:
        return self.cohort[self.site]


@dataclass(frozen=True)
class Contribution:
    """The vector and scalars are averaged under masks. `trained` only gives the cosine."""

    vector: np.ndarray
    trained: np.ndarray | None = None
    scalars: tuple[float, ...] = ()  # not negative; each has its own scale


@dataclass(frozen=True)
class RoundSum:
    """A round's unmasked sum. `values / divisor` is the weighted mean."""

    round: int
    sites: list[str]
    values: np.ndarray
    divisor: float
    scalars: tuple[float, ...]
    next_bound: float | None  # for the fixed-point grid, where the sums may steer that


@dataclass(frozen=True)
class Outcome:
    """What a party is left with when a run ends."""

    rounds: int
    state: State
    personal: np.ndarray | None = None


class SiteWork(ABC):
    """A workload at one site. It holds the records, and reads them only through a `Spend`."""

    engine: str | None = None

    @abstractmethod
    def one_sum(self, spend: Spend, turn: Turn, weight: float) -> np.ndarray:
        """One noised sum over units, untouched. The weight scales the sum and never the noise."""

    @abstractmethod
    def trial(self) -> str:
        """Compute on the records and discard the result. Says what ran, or raises."""

    def contribution(self, spend: Spend, turn: Turn) -> tuple[Contribution, Signals]:
        """For noise that is private on its own, so that anything may be made of the sums."""
        return Contribution(self.one_sum(spend, turn, 1.0)), {}

    def whole_update(self, spend: Spend, turn: Turn) -> np.ndarray:
        """What follows from all the records, clipped and noised as one unit."""
        raise VeilfedError("This workload cannot hide a whole site.")

    def signals(self, spend: Spend, turn: Turn) -> Signals:
        """What a site can tell without looking at its own sums."""
        return {}

    def pack(
        self, turn: Turn, values: np.ndarray, weight: float
    ) -> tuple[np.ndarray, Callable[[np.ndarray | None], None]]:
        """The weighted values to round, and what to call with the part that rounding leaves out."""
        return values * weight, lambda leftover: None

    def before_release(self, turn: Turn) -> None:
        """Work that stays at the site."""
        return

    def personal_model(
        self, state: State, memory: Memory, round_number: int, randomness: Randomness
    ) -> np.ndarray | None:
        return None


class Workload(ABC):
    """What all parties work out alike from the agreement. It never sees a site's records."""

    weighting: BySize
    weighs_by_size = False
    scalars = 0
    ring = np.dtype("<u4")
    # Whether later rounds can have another shape than the first.
    shape_varies = True
    allows_partial_work = False
    # A few numbers that are close for two parties if they compute the same.
    sketch: Sequence[float] = ()
    notes: Sequence[str] = ()
    # Where a deployed site keeps features for later runs.
    features_folder: Path | None = None
    # No round has more values, and no packed state more bytes.
    most_values: int
    most_bytes: int

    def __init__(self, terms: RunTerms) -> None:
        self.terms, self.plan = terms, terms.plan

    @abstractmethod
    def at_site(
        self, site: str, records: Records, coins: Randomness, fresh: Randomness, pacer: Unpaced
    ) -> SiteWork:
        """Both streams are secret. `coins` is the same for the whole run; `fresh` never repeats."""

    @abstractmethod
    def first_state(self) -> State: ...

    @abstractmethod
    def shape(self, state: State) -> Shape | None:
        """Of the round that starts from this state, or None if there is nothing left to ask.

        A size of 0 says that the workload has failed, and kept what it had.
        """

    def ring_for(self, size: int) -> np.dtype:
        """The integers that hold a round's values, where it has so many."""
        return self.ring

    @abstractmethod
    def bound(self, state: State) -> float:
        """The largest value that one site's vector is expected to hold."""

    @abstractmethod
    def apply(self, state: State, summed: RoundSum) -> State: ...

    @abstractmethod
    def for_sites(self, state: State) -> State:
        """The part that a site needs in a round."""

    @abstractmethod
    def final(self, state: State) -> State:
        """The part that a site gets at the end."""

    @abstractmethod
    def pack(self, state: State) -> bytes: ...

    @abstractmethod
    def unpack(self, payload: bytes, whole: bool) -> State:
        """Raises PeerError for anything but a state of this run: whole, or a site's part of one."""

    @abstractmethod
    def result(self, state: State) -> State:
        """What the run has found, as named in the result's file."""

    @abstractmethod
    def save(
        self, outcome: Outcome, folder: RunFolder, site: str = "", secrets: Path | None = None
    ) -> None:
        """What the guarantee does not cover goes in `secrets`, where the site has that."""

    def predictor(self, records: Records, site: str = "") -> Callable[[State], np.ndarray]:
        """Gives the outputs on public records of a final state's model: global, or the site's."""
        raise VeilfedError("A study trains no model, so there is none to test. Leave --test out.")

    def tester(self, records: Records, site: str = "") -> Callable[[State], Metrics]:
        task, outputs = task_for(self.plan.task), self.predictor(records, site)
        own = self.own_metric(records, site)
        return lambda state: task.finite_metrics(outputs(state), records.targets) | own(state)

    def own_metric(self, records: Records, site: str = "") -> Callable[[State], Metrics]:
        """Gives the mean of the user's metric, where the plan has one."""
        return lambda state: {}

    @contextmanager
    def side_by_side(self) -> Iterator[int]:
        """Around a simulation. Gives the number of sites that may compute at once."""
        yield 1
