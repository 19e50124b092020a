"""A study's state: its queries, numbered from 1, and the sum that each has got."""

import itertools
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from veilfed.agreement.terms import RunTerms
from veilfed.workloads.base import State
from veilfed.workloads.studies.study import Query, Study, Sum
from veilfed.workloads.studies.tally import Tally

FORMAT = {"veilfed_sums": "1"}
# Over all of a study's sums and parameters, which a run keeps and hands out.
MAX_VALUES = 2**22
MAX_BYTES: int = 8 * MAX_VALUES + 2**20


def with_query(state: State, number: int, query: Query) -> State:
    return state | {
        f"{number}/query": np.array([query.size, query.bound, query.share], np.float64),
        f"{number}/name": np.frombuffer(query.name.encode(), np.uint8),
        f"{number}/parameters": query.parameters,
    }


def with_sum(state: State, number: int, values: np.ndarray, sites: np.ndarray) -> State:
    """`sites` has a flag for each site of the roster."""
    return state | {f"{number}/values": values, f"{number}/sites": sites.astype(np.uint8)}


def open_query(state: State) -> Query | None:
    """The query that has no sum yet."""
    number = open_number(state)
    return None if number is None else _query(state, number)


def open_number(state: State) -> int | None:
    asked = {int(key.partition("/")[0]) for key in state}
    return min((number for number in asked if f"{number}/values" not in state), default=None)


def budget_share(terms: RunTerms, query: Query) -> float | None:
    """Of the whole run's budget, which also holds the spare attempts."""
    assert terms.plan.study_table
    return query.share / terms.plan.study_table.attempts if terms.private else None


def site_noise(terms: RunTerms, query: Query) -> float:
    """In units of the bound. All sites sum every unit under one cap, so all have the same terms."""
    return terms.any_site.train_at(budget_share(terms, query)).noise_std


def sums_in(state: State, terms: RunTerms) -> list[Sum]:
    sums = []
    for number in itertools.takewhile(lambda n: f"{n}/values" in state, itertools.count(1)):
        query, values = _query(state, number), state[f"{number}/values"]
        sites = tuple(itertools.compress(terms.sizes, state[f"{number}/sites"].tolist()))
        if values.shape != (query.size,) or not sites:
            raise ValueError("a sum does not fit its query")
        noise = site_noise(terms, query) * query.bound * math.sqrt(len(sites))
        sums.append(Sum(query, values.astype(np.float64), noise, sites))
    return sums


def pack_sums(state: State) -> bytes:
    return safetensors.numpy.save(state, FORMAT)


def unpack_sums(payload: bytes, terms: RunTerms, study: Study | None) -> State | None:
    """None unless these are sound sums. A tally also reads the two forms that 0.1.0 stored."""
    with suppress(ValueError, KeyError, TypeError, OverflowError):
        try:
            state = safetensors.numpy.load(payload)
        except safetensors.SafetensorError:
            if not isinstance(study, Tally) or len(payload) != 8 + 4 * study.query.size:
                return None
            # A fixed-point bound, then the counts in units of the query's, then the sites.
            old = np.frombuffer(payload, "<f4", offset=8).astype(np.float64)
            state = {"counts": old[:-1] * study.query.bound, "sites": old[-1:]}
        if "counts" in state and isinstance(study, Tally):
            counts, sites = np.append(state["counts"], 0), int(state["sites"].item())
            state = with_query({}, 1, study.query)
            # Only the number of sites was kept, and a tally reads no more.
            flags = np.arange(len(terms.sizes)) < sites
            state = with_sum(state, 1, counts, flags) if sites else state
        sums_in(state, terms)
        asked = open_query(state)
        if asked and study and not study.asks(asked):
            return None
        return state if all(np.isfinite(array).all() for array in state.values()) else None
    return None


def _query(state: State, number: int) -> Query:
    (size, bound, share), name = state[f"{number}/query"].tolist(), state[f"{number}/name"]
    return Query(size, bound, share, name.tobytes().decode(), state[f"{number}/parameters"])


def read_sums(path: Path, terms: RunTerms, study: Study | None) -> State | None:
    with path.open("rb") as file:
        return unpack_sums(file.read(MAX_BYTES), terms, study)
