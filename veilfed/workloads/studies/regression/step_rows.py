"""What each row adds to a regression's step. This is all of a fit that reads records."""

import math

import numpy as np

from veilfed.data.records import Records
from veilfed.workloads.studies.built_in import person_means
from veilfed.workloads.studies.regression.families import Family
from veilfed.workloads.studies.regression.steps import FLAG, NewtonStep, total


def step_rows(
    step: NewtonStep,
    family: Family,
    inputs: np.ndarray,
    outcome: np.ndarray,
    offset: np.ndarray | float,
    records: Records,
) -> np.ndarray:
    """Inputs and the result have a line for each column or cell, and a place for each row."""
    first, rows = step.waves, len(records)
    centred = inputs - step.centre[first:, None]
    slopes = total([offset + np.zeros(rows), *step.slopes[first:, None] * centred])
    z = np.zeros_like(centred)
    for at, line in enumerate(centred):
        z[at:] += step.whitening[first + at :, first + at, None] * line
    is_exact = step.is_exact
    if is_exact:  # the gate takes the mean of a person's rows, and a plain fit takes their sum
        owners, found = records.owners, family.residuals(step, slopes, outcome)
        weight = np.ones(len(records)) if owners is None else np.bincount(owners)[owners]
    else:
        weight, found = family.weighted(step, slopes, outcome, total([np.zeros(rows), *z * z]))

    layout, waves = step.layout(), step.centred_waves()
    score = _times_columns(weight * found.values, waves, z)
    checks = {part: weight * values for part, values in found.checks.items()}
    out = np.empty((max(place.stop for place, _ in layout.values()), len(records)))
    for part, (place, factor) in layout.items():
        cells, bound = out[place], step.bound(part)
        if part == "counts":
            cells[0], cells[1], cells[2] = factor, factor * weight, 0
        elif part == "score":
            np.multiply(score, factor, out=cells)
        elif part == "information":
            _write_information(cells, factor * weight * found.slopes, waves, z)
        elif part == "variances":
            squares = _moves(step, [*score, checks.get("tail", 0 * weight)], records) ** 2
            cells[:] = squares * (factor if is_exact else factor / _excess(squares, bound))
        else:
            cells[0] = factor * (checks[part] if is_exact else checks[part].clip(-bound, bound))
    if is_exact:
        excess = _excess(out, 0.99)
        out /= excess
        out[2] = (excess > 1) * (layout["counts"][1] * step.bound("counts") * FLAG)
    return out


def _moves(step: NewtonStep, scores: list[np.ndarray], records: Records) -> np.ndarray:
    """How each row's whole person moves each estimate."""
    moves = total(step.directions[:, at, None] * line for at, line in enumerate(scores))
    return person_means(moves.T, records).T


def _excess(vectors: np.ndarray, bound: float) -> np.ndarray:
    return np.maximum(np.sqrt(total(vectors * vectors)) / bound, 1)


def _times_columns(amounts: np.ndarray, waves: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Each interval's amounts times 1, the waves and z, summed over the intervals."""
    whole = total(amounts)
    return np.vstack([whole, *(total(wave[:, None] * amounts) for wave in waves), whole * z])


def _write_information(
    out: np.ndarray, slopes: np.ndarray, waves: np.ndarray, z: np.ndarray
) -> None:
    """The lower triangle of each row's matrix, scaled to be as long as the whole matrix."""
    first, start = _times_columns(slopes, waves, z), 1
    out[0], doubled = first[0], math.sqrt(2) * first
    for at, wave in enumerate(waves, 2):
        line = _times_columns(wave[:, None] * slopes, waves[: at - 1], z[:0])
        line[:-1] *= math.sqrt(2)
        out[start : (start := start + at)] = line
    for at, line in enumerate(z, 1 + len(waves)):
        np.multiply(doubled[:at], line, out=out[start : start + at])
        np.multiply(first[at], line, out=out[start + at])
        start += at + 1
