"""Makes a deployed site's answers take a time that follows from public sizes alone.

All work on records is timed. Before the site answers, it waits out the rest of what that work
could have taken, going by the declared size and by this machine's speed on made-up records.
"""

import csv
import logging
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import numpy as np

from veilfed.data import limits
from veilfed.data.records import Records
from veilfed.data.stored_rows import fits_memory
from veilfed.plan.task import TaskPlan

# An allowance is this many times what made-up records took, and an answer gets this much more.
SLACK, SPARE_SECONDS = 1.5, 0.02
# A site may hold this many times its declared size, which is a round figure.
UNDERSTATEMENT = 1.1
# A larger job is timed on this many rows or bytes, and the time scaled up.
MOST_TIMED_ROWS, MOST_TIMED_BYTES = 2048, 32 << 20
TIMINGS = 3
# Reading a cell may take this many times as long as parsing one number: a file has other columns.
LOADING_SLACK, LOADING_SPARE_SECONDS = 10, 1.0
# Filling, selecting and hashing so many encoded values takes as long as a cell may.
VALUES_A_CELL = 25
# And so does unpacking, windowing and resizing so many voxels, with their mask.
VOXELS_A_CELL = 25
CELLS_A_PATIENT = 20_000  # for opening files
WAKING_SECONDS = 0.5
# Of a modest solid-state disk.
SEEK_SECONDS, DISK_BYTES_A_SECOND = 1e-4, 400e6

log = logging.getLogger(__name__)


class Unpaced:
    """For a simulation, or a run without privacy."""

    overruns = 0

    @contextmanager
    def working(self, seconds: float) -> Iterator[None]:
        """Around work on records, which may take so long. Within other such work, it adds none."""
        yield

    def allowance(
        self, key: Hashable, work: Callable[[Records], object], units: float, made_up: "MadeUp"
    ) -> float:
        """The seconds for `work` on a random number of units with this mean."""
        return 0.0

    def wait(self) -> None:
        """Call this before anything shows that the work is done."""


class Pacer(Unpaced):
    """`check` may raise to end long work. Only the site's own people may cause that: anyone else
    could find the moment at which work turns into waiting."""

    def __init__(
        self, on_overrun: Callable[[], None], check: Callable[[], None] = lambda: None
    ) -> None:
        self._on_overrun, self._check = on_overrun, check
        self._allowances: dict[Hashable, float] = {}
        self._allowed = self._worked = 0.0
        self._working = False

    @contextmanager
    def working(self, seconds: float) -> Iterator[None]:
        if self._working:
            yield
            return
        self._check()
        self._working, start = True, time.perf_counter()
        try:
            yield
        finally:
            self._worked += time.perf_counter() - start
            self._working, self._allowed = False, self._allowed + seconds

    def allowance(
        self, key: Hashable, work: Callable[[Records], object], units: float, made_up: "MadeUp"
    ) -> float:
        if key not in self._allowances:
            most = _most(units)
            timed = min(math.ceil(most), max(made_up.timed_rows // made_up.most_rows, 1))
            records = made_up.units(timed)
            work(records)  # the first call also makes the checks of chunk sizes
            seconds = statistics.median(_seconds(lambda: work(records)) for _ in range(TIMINGS))
            self._allowances[key] = SLACK * seconds * max(most / timed, 1)
        return self._allowances[key]

    def wait(self) -> None:
        """Work that overran waits for the next doubling, so that it tells as little as it can."""
        allowed, worked = self._allowed + SPARE_SECONDS, self._worked
        self._allowed = self._worked = 0.0
        resumed = time.perf_counter()
        if worked > allowed:
            allowed *= 2 ** math.ceil(math.log2(worked / allowed))
            self.overruns += 1
            self._on_overrun()
            if self.overruns == 1:
                log.warning(
                    "Work on this site's records took longer than its declared size allows for, "
                    "and the late answer can tell that. Check the declared size, the machine's "
                    "load and, for scans, task.voxels. `veilfed status` counts these overruns, "
                    "and the count stays here."
                )
        while (left := resumed + allowed - worked - time.perf_counter()) > WAKING_SECONDS:
            time.sleep(WAKING_SECONDS / 2)
            self._check()
        time.sleep(max(0.0, left))


class MadeUp:
    """The slowest units that the plan allows: `example`'s rows, `most_rows` to a person."""

    def __init__(
        self, example: Records, most_rows: int | None, timed_rows: int = MOST_TIMED_ROWS
    ) -> None:
        inputs = example.inputs
        arrays = [*(inputs.values() if isinstance(inputs, dict) else [inputs]), example.targets]
        self._row_bytes = sum(array.nbytes for array in arrays) / len(example)
        self.timed_rows = min(timed_rows, math.ceil(MOST_TIMED_BYTES / self._row_bytes))
        self._example, self._persons, self.most_rows = example, bool(most_rows), most_rows or 1

    def units(self, count: int, is_slowest: bool = True) -> Records:
        # Persons with different numbers of rows never share a chunk, so there is one of each.
        sizes = [*range(1, self.most_rows * is_slowest), *[self.most_rows] * count]
        rows = self._example.select_rows(np.arange(sum(sizes)) % len(self._example))
        persons = np.arange(len(sizes)).repeat(sizes) if self._persons else None
        return Records(rows.inputs, rows.targets, persons)

    def reading_seconds(self, units: float, most_held: float) -> float:
        """For so many units from disk, if a site with `most_held` rows would keep them there."""
        if fits_memory(most_held * self._row_bytes):
            return 0.0
        each = SEEK_SECONDS + self._row_bytes / DISK_BYTES_A_SECOND
        return _most(units) * self.most_rows * each


def _most(units: float) -> float:
    return UNDERSTATEMENT * units + 2 * math.sqrt(units)


def loading_allowance(task: TaskPlan, rows: int, spare: float = LOADING_SPARE_SECONDS) -> float:
    """The seconds in which a site reads and encodes so many rows."""
    # In cells of a table. Words are shorter, and an array's values far cheaper.
    cost = len(task.columns) + 2 + (task.text_column.length / 4 if task.text_column else 0)
    cost += task.encoded_width / VALUES_A_CELL
    if task.shape and not task.columns:
        shapes = task.shape.values() if isinstance(task.shape, dict) else [task.shape]
        cost = 50 + sum(map(math.prod, shapes)) / 100
    return spare + cost * min(rows, limits.MAX_ROWS) * _seconds_a_cell()


def scans_allowance(task: TaskPlan, patients: int) -> float:
    """A site reads every slice at its full size, however few and small the rows of a step are."""
    if not task.most_slices:
        return 0.0
    cells = task.voxels / VOXELS_A_CELL + CELLS_A_PATIENT
    return UNDERSTATEMENT * patients * cells * _seconds_a_cell()


def _seconds_a_cell() -> float:
    lines = ["12.5,0.25,100,7"] * 2000
    parsing = min(
        _seconds(lambda: [float(cell) for row in csv.reader(lines) for cell in row])
        for _ in range(TIMINGS)
    )
    return LOADING_SLACK * parsing / (4 * len(lines))


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
