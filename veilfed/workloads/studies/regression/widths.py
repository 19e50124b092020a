"""How wide a regression's intervals would be: the study itself, rehearsed on made-up records.

Their columns are independent, their categories equally common, and no input has an effect. So these
widths are the best that the declared sizes allow.
"""

import math
from dataclasses import dataclass

import numpy as np

from dp.queries import bounded_sum
from veilfed.agreement.terms import RunTerms
from veilfed.data.records import Records
from veilfed.workloads.studies.built_in import built_in_study
from veilfed.workloads.studies.regression.families import Gaussian
from veilfed.workloads.studies.regression.fit import RegressionStudy
from veilfed.workloads.studies.state import site_noise
from veilfed.workloads.studies.study import Query, Sum

EVENT_SHARES = (0.5, 0.1, 0.02)
# A larger federation's made-up rows each stand for several records.
MOST_ROWS, CHUNK_ROWS = 20_000, 1000
# A fit with more terms is rehearsed once.
REHEARSALS, MANY_TERMS = 5, 30
NORMAL_MARGIN = 1.96


@dataclass(frozen=True)
class Width:
    """Half of a 95% interval on the link's scale, or None where there would be no figure.

    It is for one standard deviation of a number. For a linear model it is in standard deviations
    of the residual, and there is no `event_share`.
    """

    term: str
    event_share: float | None
    margin: float | None
    margin_without_privacy: float


def expected_widths(terms: RunTerms) -> list[Width]:
    assert terms.plan.study
    kind = built_in_study(terms.plan.study.name)
    assert issubclass(kind, RegressionStudy)
    study, sizes = kind(terms.plan, terms.sizes, 0), list(terms.sizes.values())
    sizes = sizes if study.design.sites else [sum(sizes)]
    sites = [(kind(terms.plan, terms.sizes, at), size) for at, size in enumerate(sizes)]
    shares = [None] if isinstance(study.family, Gaussian) else EVENT_SHARES
    return [width for share in shares for width in _Rehearsal(terms, sites, share).widths()]


class _Rehearsal:
    def __init__(
        self, terms: RunTerms, sites: list[tuple[RegressionStudy, int]], event_share: float | None
    ) -> None:
        self._terms, self._sites, self._event_share = terms, sites, event_share
        self._study, self._random = sites[0][0], np.random.default_rng(0)
        self._values = []
        for study, size in sites:
            rows = math.ceil(size * min(MOST_ROWS / sum(terms.sizes.values()), 1))
            inputs = [each.made_up(rows, self._random) for each in study.design.variables]
            outcomes = study.made_up_outcomes(event_share or 0, rows, self._random)
            self._values.append(np.vstack([*inputs, outcomes]))

    def widths(self) -> list[Width]:
        design, share = self._study.design, self._event_share
        runs = [self._margins() for _ in range(1 if len(design.names) > MANY_TERMS else REHEARSALS)]
        widths = []
        for name, parts, plain in zip(design.names, design.parts, self._plain(), strict=True):
            numbers = [design.variables[at] for at, level in parts if level is None]
            unit = math.prod(each.made_up_deviation for each in numbers) / self._outcome_deviation
            margin = unit * float(np.median([run.get(name, math.inf) for run in runs]))
            widths.append(Width(name, share, margin if margin < math.inf else None, unit * plain))
        return widths

    @property
    def _outcome_deviation(self) -> float:
        return 1.0 if self._event_share else self._study.outcomes[0].made_up_deviation

    def _margins(self) -> dict[str, float]:
        sums: list[Sum] = []
        while query := self._study.ask(sums):
            sums.append(self._sum(query))
        rows = [row for row in self._study.result(sums)["table"] if row["low"] is not None]
        return {row["term"]: (row["high"] - row["low"]) / 2 for row in rows}

    def _sum(self, query: Query) -> Sum:
        sizes = self._terms.sizes
        noise = site_noise(self._terms, query) * math.sqrt(len(sizes))
        total = self._random.normal(0, noise, query.size)
        for (study, size), values in zip(self._sites, self._values, strict=True):
            rows = values.shape[1]
            records = Records({"values": values.T}, np.zeros(rows))
            parts = (slice(start, start + CHUNK_ROWS) for start in range(0, rows, CHUNK_ROWS))
            chunks = (study.rows_for(query, records.select_rows(part)) for part in parts)
            total += bounded_sum(chunks, np.full(rows, size / rows), query.size, query.bound)
        return Sum(query, total * query.bound, noise * query.bound, tuple(sizes))

    def _plain(self) -> list[float]:
        """The margins of maximum likelihood, where every record has the same information."""
        study, share = self._study, self._event_share
        matrix = np.hstack([study.design.matrix(v, at) for at, v in enumerate(self._values)])
        centred = matrix - matrix.mean(axis=1, keepdims=True)
        lengths = np.maximum(np.linalg.norm(centred, axis=1), 1e-100)
        correlations = (centred @ centred.T) / np.outer(lengths, lengths)
        inflation = np.diag(np.linalg.inv(correlations + 1e-12 * np.eye(len(matrix))))
        information = study.family.information_at(share) if share else self._outcome_deviation**-2
        information *= sum(self._terms.sizes.values()) / matrix.shape[1]
        return (NORMAL_MARGIN * np.sqrt(inflation / information) / lengths).tolist()
