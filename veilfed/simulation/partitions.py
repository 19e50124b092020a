"""Give each simulated site its records, and hold some out for testing.

A split follows from the data, the plan's [simulation] table and the seed, and from nothing else,
so that methods compared under one seed see the same sites."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dp.randomness import Randomness
from protocol.errors import ProtocolError
from protocol.keys import check_name
from protocol.roster import MAX_SITES
from veilfed.data.column import Cells
from veilfed.data.loading import Source, load_grouped
from veilfed.data.records import Records, join_records, shape_of
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.plan.simulation import Partition, SimulationPlan
from veilfed.plan.task import TaskPlan, comparable
from veilfed.simulation.alterations import alter
from veilfed.simulation.dealing import deal, members, proportions, strata
from veilfed.text import listed
from veilfed.workloads.studies.selection import RowFilter

TEST_SHARE = 0.2
# A skewed draw can leave a site with nothing; it is topped up to this many units.
LEAST_UNITS = 10


@dataclass(frozen=True)
class SimulatedData:
    sites: dict[str, Records]
    test: Records
    site_tests: dict[str, Records]
    """Held-out records like each site's own. A site that has none is left out."""
    task: TaskPlan
    """The plan's task, with the shape of an array record filled in."""


@dataclass(frozen=True)
class _Pool:
    """The records of one source, and each row's cell in the column that names its site."""

    records: Records
    cells: np.ndarray  # of strings, or empty

    def select(self, units: np.ndarray) -> "_Pool":
        rows = units if self.records.owners is None else units[self.records.owners]
        return _Pool(
            self.records.select_rows(rows), self.cells[rows] if len(self.cells) else self.cells
        )


def split_sites(
    plan: Plan, randomness: Randomness, data: Source = None, test: Source = None
) -> SimulatedData:
    """`data` and `test` replace the plan's files: a source, or a list or dict of one a site."""
    split = _Splitter(plan, randomness.derive("split")).split(data, test)
    if plan.filter is None:
        return split
    # After the split, so that a record is held out or not whatever the filter.
    rows = RowFilter(plan)
    twin = plan.model_copy(update={"task": rows.task})
    readable = _Splitter(twin, randomness.derive("split")).split(data, test, altered=False)

    def kept(parts: Mapping[str, Records], twins: Mapping[str, Records]) -> dict[str, Records]:
        return {name: part.select_rows(rows.selects(twins[name])) for name, part in parts.items()}

    sites, tests = kept(split.sites, readable.sites), kept(split.site_tests, readable.site_tests)
    held = split.test.select_rows(rows.selects(readable.test))
    if empty := [name for name, part in (*sites.items(), ("the test", held)) if not len(part)]:
        raise VeilfedError(f"where leaves no record for {listed(empty)}. Widen it.")
    tests = {name: part for name, part in tests.items() if len(part)}
    return replace(split, sites=sites, test=held, site_tests=tests)


class _Splitter:
    def __init__(self, plan: Plan, randomness: Randomness) -> None:
        self.simulation = plan.simulation or SimulationPlan()
        self.task, self.folder, self.randomness = plan.task, plan.folder, randomness

    def split(self, data: Source, test: Source, altered: bool = True) -> SimulatedData:
        if test is None:
            test = self._paths(self.simulation.test)
        if data is None:
            data = self._paths(self.simulation.data)
        if data is None:
            raise VeilfedError(
                'The plan names no data. Under [simulation], add data = "FILE"; from Python, give '
                "data=... instead."
            )
        sources = _per_site(data)
        result = self._split_one(data, test) if sources is None else self._keep_apart(sources, test)
        return self._alter(result) if altered else result

    def _paths(self, paths: str | list[str] | None) -> Path | list[Path] | None:
        if isinstance(paths, list):
            return [self.folder / path for path in paths]
        return None if paths is None else self.folder / paths

    def _rng(self, *purpose: str | int) -> np.random.Generator:
        return np.random.default_rng(int.from_bytes(self.randomness.derive(*purpose).bytes(16)))

    def _load(self, source: Source) -> _Pool:
        records, cells = load_grouped(
            source, self.task, self.simulation.partition.column, self.folder
        )
        pool = _Pool(records, np.array(cells.texts() if cells else [], dtype=object))
        if not self.task.columns and self.task.shape is None:
            self.task = self.task.model_copy(update={"shape": shape_of(pool.records.inputs)})
        return pool

    def _load_together(self, test: Source) -> _Pool:
        pools = [self._load(source) for source in (_per_site(test) or {"": test}).values()]
        records = join_records([pool.records for pool in pools])
        return _Pool(records, np.concatenate([pool.cells for pool in pools]))

    def _train_and_test(self, source: Source, test: Source, site: int = 0) -> tuple[_Pool, _Pool]:
        """With `validation`, the second part comes from the training records; no test is read."""
        train = self._load(source)
        place = str(source) if isinstance(source, str | os.PathLike) else f"Data source {site + 1}"
        if test is None:
            train, held = _hold_out(train, TEST_SHARE, self._rng("test", site), place)
        if share := self.simulation.validation:
            return _hold_out(train, share, self._rng("validation", site), place)
        return train, held if test is None else self._load_together(test)

    def _keep_apart(self, sources: dict[str, Source], test: Source) -> SimulatedData:
        if self.simulation.partition != Partition():
            raise VeilfedError("The data comes one source a site. Remove simulation.partition.")
        tests = _per_site(test)
        if test is not None and tests is None and not self.simulation.validation:
            sites = {name: self._load(source).records for name, source in sources.items()}
            return SimulatedData(sites, self._load(test).records, {}, self.task)
        if tests is not None and len(tests) != len(sources):
            raise VeilfedError(
                f"There are {len(sources)} data files and {len(tests)} test files. "
                "Give one test file for each site, one for all, or none."
            )
        own = [test] * len(sources) if tests is None else list(tests.values())
        if isinstance(test, Mapping) and tests is not None and set(tests) == set(sources):
            own = [tests[name] for name in sources]
        sites, site_tests = {}, {}
        for at, (name, source) in enumerate(sources.items()):
            train, held = self._train_and_test(source, own[at], at)
            sites[name], site_tests[name] = train.records, held.records
        return SimulatedData(sites, join_records(list(site_tests.values())), site_tests, self.task)

    def _split_one(self, source: Source, test: Source) -> SimulatedData:
        train, held = self._train_and_test(source, test)
        split = self._by_column if self.simulation.partition.column else self._by_chance
        sites, site_tests = split(train, held)
        site_tests = {name: records for name, records in site_tests.items() if len(records)}
        return SimulatedData(sites, held.records, site_tests, self.task)

    def _by_chance(self, *pools: _Pool) -> list[dict[str, Records]]:
        train, test = (pool.records for pool in pools)
        count, partition = self.simulation.site_count, self.simulation.partition
        if train.units < count:
            raise VeilfedError(
                f"{train.units} training records or persons cannot fill {count} sites. "
                "Lower simulation.sites, give more data, or check who counts as one person."
            )
        rng = self._rng("partition")
        train_strata, test_strata = strata(train, test, self.task, partition, rng)
        counts = np.bincount(train_strata, minlength=test_strata.max() + 1)
        table = proportions(counts, count, partition, rng)
        least = 1 if partition.shares else min(LEAST_UNITS, train.units // count)
        dealt = deal(train_strata, table, least, rng), deal(test_strata, table, 0, rng)
        return [
            dict(zip(_numbered(count), map(records.select_units, units), strict=True))
            for records, units in zip((train, test), dealt, strict=True)
        ]

    def _by_column(self, *pools: _Pool) -> list[dict[str, Records]]:
        spellings = {comparable(cell): cell for cell in reversed(Cells(pools[0].cells).distinct[0])}
        values = sorted(spellings, key=lambda value: (isinstance(value, str), value))
        if len(values) > MAX_SITES or self.simulation.sites not in (None, len(values)):
            raise VeilfedError(
                f"Column {self.simulation.partition.column!r} has {len(values):,} values, and "
                f"each becomes a site (at most {MAX_SITES:,}). Set simulation.sites to that number "
                "or remove it, or choose another column."
            )
        names = _site_names([spellings[value] for value in values])
        site_of = {value: at for at, value in enumerate(values)}
        parts = []
        for pool in pools:
            cells, codes = Cells(pool.cells).distinct
            sites = np.array([site_of.get(comparable(cell), len(names)) for cell in cells])[codes]
            rows = members(sites, len(names) + 1)[:-1]
            parts.append(dict(zip(names, map(pool.records.select_rows, rows), strict=True)))
        return parts

    def _alter(self, data: SimulatedData) -> SimulatedData:
        """The common test set stays as it is; a site's own follows it, except into noise."""
        altered = self.simulation.altered
        if altered is None:
            return data
        if altered.sites > len(data.sites):
            raise VeilfedError(
                f"simulation.altered.sites is {altered.sites}, but there are only "
                f"{len(data.sites)} sites. Lower it."
            )
        sites, tests = dict(data.sites), dict(data.site_tests)
        for at, name in enumerate(list(sites)[: altered.sites]):
            rng = self._rng("altered", at)
            sites[name] = alter(sites[name], data.task, altered, rng)
            if name in tests and altered.kind != "random_labels":
                tests[name] = alter(tests[name], data.task, altered, rng)
        return replace(data, sites=sites, site_tests=tests)


def _hold_out(
    pool: _Pool, share: float, rng: np.random.Generator, place: str
) -> tuple[_Pool, _Pool]:
    units = pool.records.units
    if units < 2:
        raise VeilfedError(
            f"{place}: one record or person is too few to train and test on. Give more data, "
            "or check who counts as one person."
        )
    held = rng.permutation(units) < max(1, round(share * units))
    return pool.select(~held), pool.select(held)


def _per_site(data: Source) -> dict[str, Source] | None:
    """One source a site by its name, or None if `data` is a single source."""
    if isinstance(data, Mapping) and data:
        return dict(zip(_site_names(list(map(str, data))), data.values(), strict=True))
    if not isinstance(data, list) or not data:
        return None
    # A list of (x, y) pairs with one label each is a dataset, not a list of sites.
    if isinstance(data[0], tuple) and np.ndim(data[0][-1]) == 0:
        return None
    paths = [source for source in data if isinstance(source, str | os.PathLike)]
    stems = [Path(Path(path).name.removesuffix(".gz")).stem for path in paths]
    names = _site_names(stems) if len(stems) == len(data) else _numbered(len(data))
    return dict(zip(names, data, strict=True))


def _site_names(wishes: list[str]) -> list[str]:
    """The wished names if all can name a site and its ledger file, else numbered ones."""
    names = [re.sub(r"[^A-Za-z0-9._-]+", "-", _unaccented(wish)).strip("-._") for wish in wishes]
    try:
        for name in names:
            check_name(name)
    except ProtocolError:
        return _numbered(len(names))
    different = {name.lower() for name in names} - {"coordinator"}
    return names if len(different) == len(names) else _numbered(len(names))


def _unaccented(name: str) -> str:
    return "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))


def _numbered(count: int) -> list[str]:
    return [f"site-{number:0{len(str(count))}}" for number in range(1, count + 1)]


def counted_data(plan: Plan, data: SimulatedData, has_test: bool = False) -> SimulatedData:
    """Statistics take all of the data. An evaluation takes the records that training held out.

    `has_test` says that test records were given apart from the plan.
    """
    if plan.evaluation:
        sites = _held_out(data)
    elif has_test or plan.simulation.test:
        sites = data.sites
    else:
        sites = {
            site: join_records([own, data.site_tests[site]]) if site in data.site_tests else own
            for site, own in data.sites.items()
        }
    return replace(data, sites=sites, test=data.test.select_rows(slice(0)), site_tests={})


def _held_out(data: SimulatedData) -> dict[str, Records]:
    if data.site_tests:
        return data.site_tests
    # One test file for sites that each have a data file: nothing says whose a record is.
    count, test = len(data.sites), data.test
    if test.units < count:
        raise VeilfedError(f"{test.units} test records or persons cannot fill {count} sites.")
    units = np.arange(test.units)
    return {site: test.select_units(units[at::count]) for at, site in enumerate(data.sites)}
