"""Decide which site gets each unit of one pool of records."""

import numpy as np

from veilfed.data.records import Records
from veilfed.data.stored_rows import blocks
from veilfed.errors import VeilfedError
from veilfed.plan.simulation import Partition
from veilfed.plan.task import TaskPlan

# Numeric labels and features are cut into this many strata, which then skew as classes do.
STRATA = 10
MAX_TABLE_CELLS = 50_000_000
_FITTING_PASSES = 300


def strata(
    train: Records, test: Records, task: TaskPlan, partition: Partition, rng: np.random.Generator
) -> list[np.ndarray]:
    """The stratum of each training unit and of each test unit, going by a unit's first row."""
    both = (train, test)
    if partition.kind == "features":
        anchors = numeric_inputs(train, "A partition by features")
        anchors = anchors[rng.choice(len(train), min(STRATA, len(train)), replace=False)]
        return [_nearest(numeric_inputs(part, ""), anchors)[part.unit_starts] for part in both]
    if partition.kind != "dirichlet":
        return [np.zeros(part.units, dtype=np.int64) for part in both]
    if task.is_dense:
        raise VeilfedError(
            f'A "dirichlet" partition needs one label a record, which {task.kind} lacks. Choose '
            "another kind."
        )
    labels = [part.targets[part.unit_starts] for part in both]
    if task.ranges:
        labels = [rows[:, 0] for rows in labels]
    if task.kind == "survival":
        labels = [np.where(rows[:, 1] > 0.5, rows[:, 0], -rows[:, 0]) for rows in labels]
    if task.kind in ("regression", "survival"):
        edges = np.quantile(labels[0], np.arange(1, STRATA) / STRATA)
        return [np.searchsorted(edges, values) for values in labels]
    if task.kind == "multilabel":
        # A record goes by its rarest class; those with none form a stratum of their own.
        rarity = 1 / (1 + labels[0].sum(axis=0))
        return [(1 + (flags * rarity).argmax(axis=1)) * flags.any(axis=1) for flags in labels]
    return labels


def numeric_inputs(records: Records, need: str) -> np.ndarray:
    """The input that holds measurements, as opposed to token numbers."""
    inputs = records.inputs
    for array in inputs.values() if isinstance(inputs, dict) else [inputs]:
        if array.dtype.kind != "i":
            return array
    raise VeilfedError(
        f"{need} needs numbers or images, and these records are text. Choose another kind."
    )


def _nearest(inputs: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    anchors = np.asarray(anchors, np.float64).reshape(len(anchors), -1)
    half_norms = (anchors**2).sum(axis=1) / 2
    flat = (block.reshape(len(block), anchors.shape[1]) for block in blocks(inputs))
    # einsum's sums, unlike a matrix product's, do not depend on the number of threads.
    return np.concatenate(
        [(np.einsum("ij,kj->ik", block, anchors) - half_norms).argmax(axis=1) for block in flat]
    )


def proportions(
    counts: np.ndarray, sites: int, partition: Partition, rng: np.random.Generator
) -> np.ndarray:
    """The part of each stratum (a row) that goes to each site (a column)."""
    if len(counts) * sites > MAX_TABLE_CELLS:
        raise VeilfedError(
            f"{len(counts):,} classes times {sites:,} sites is over the limit of "
            f"{MAX_TABLE_CELLS:,} for a skewed partition. Use fewer sites."
        )
    shares = np.array(partition.shares or [1.0] * sites)
    shares /= shares.sum()
    if partition.kind == "iid":
        return shares[None]
    # At a small alpha whole columns underflow to 0, which no scaling could lift.
    table = rng.dirichlet(np.full(sites, partition.alpha), size=len(counts)) + 1e-12
    if partition.shares is not None:
        # Scaling columns and rows in turn keeps the drawn skew and meets the given sizes.
        for _ in range(_FITTING_PASSES):
            table *= shares * counts.sum() / (table * counts[:, None]).sum(axis=0)
            table /= table.sum(axis=1, keepdims=True)
    return table / table.sum(axis=1, keepdims=True)


def deal(
    stratum_of: np.ndarray, table: np.ndarray, least: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Each site's units, sorted. A site with fewer than `least` takes from the largest."""
    site_of = np.empty(len(stratum_of), dtype=np.int64)
    for stratum, units in enumerate(members(stratum_of, len(table))):
        # Evenly spaced points, at a random offset so that rounding favours no site.
        points = (np.arange(len(units)) + rng.random()) / max(len(units), 1)
        site_of[rng.permutation(units)] = np.searchsorted(
            table[stratum].cumsum()[:-1], points, "right"
        )
    held = members(site_of, table.shape[1])
    sizes = np.array([len(units) for units in held])
    for site in np.flatnonzero(sizes < least):
        while sizes[site] < least:
            donor = sizes.argmax()
            moved = min(least - sizes[site], sizes[donor] - least)
            taken, held[donor] = np.split(rng.permutation(held[donor]), [moved])
            held[site] = np.concatenate([held[site], taken])
            sizes[[site, donor]] += moved, -moved
    return [np.sort(units) for units in held]


def members(group_of: np.ndarray, groups: int) -> list[np.ndarray]:
    """The indices in each group."""
    ends = np.bincount(group_of, minlength=groups).cumsum()
    return np.split(np.argsort(group_of, kind="stable"), ends[:-1])
