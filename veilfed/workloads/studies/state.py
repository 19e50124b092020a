"""A study's state: its queries, numbered from 1, and the sum that each has got."""

import itertools
import math
from contextlib import suppress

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


def with_sum(state: State, number: int, values: np.ndarray, sites: int) -> State:
    return state | {f"{number}/values": values, f"{number}/sites": np.array([sites], np.int64)}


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
        sites = int(state[f"{number}/sites"].item())
        if values.shape != (query.size,) or not 1 <= sites <= len(terms.sizes):
            raise ValueError("a sum does not fit its query")
        noise = site_noise(terms, query) * query.bound * math.sqrt(sites)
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
            state = with_sum(state, 1, counts, sites) if sites else state
        sums_in(state, terms)
        open_query(state)
        return state if all(np.isfinite(array).all() for array in state.values()) else None
    return None


def _query(state: State, number: int) -> Query:
    (size, bound, share), name = state[f"{number}/query"].tolist(), state[f"{number}/name"]
    return Query(size, bound, share, name.tobytes().decode(), state[f"{number}/parameters"])
