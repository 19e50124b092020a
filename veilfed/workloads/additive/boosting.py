"""What is made of each noised histogram: all terms take a smoothed Newton step at once.

The state's arrays have a line for each node, and a last one for the intercept. Only the lines of
knots are measured, and the model's values between knots lie on straight lines.
"""

import math

import numpy as np

from veilfed.data.tasks import SPAN
from veilfed.models.additive import AdditiveLayout, Term
from veilfed.plan.plan import Plan
from veilfed.workloads.additive import knots
from veilfed.workloads.additive.queries import TAIL_POWER, Asked, Histograms, asked_in
from veilfed.workloads.additive.smoothing import Smoother, covariances
from veilfed.workloads.base import State

# From so many rounds on, the records are counted twice, and curvature measured more than once.
MANY_ROUNDS = 20
# The shares of the run at which curvature is measured, and from which models are averaged.
CURVATURE_AT, AVERAGED_FROM = (0.3, 0.1, 0.6), 0.25
CURVATURE_GAIN = 0.6
# A knot needs so many times the noise on a count (half that in a long run), and so many records.
KNOT_NOISES, KNOT_RECORDS = 4.0, 30
# A knot with more than so many noises, and this share of all records, needs less of a row's length.
PLENTY_NOISES, PLENTY_SHARE = 3.0, 0.01
INTERCEPT_EMPHASIS = 0.5
# The part of its Newton step that a term takes in a round, once momentum has built up.
PACE, MOST_MOMENTUM, MOST_STEP = 0.45, 0.85, 1.5
# A number's error counts up to at least this many times the mean one. To cut a skewed label's
# errors that short would bias it, so the reach grows until their tail is this share of their size.
# That share is kept within so many noises, as noise decides what a longer reach is worth.
REACH, TAIL_SHARE, TAIL_NOISES, LEAST_TAIL = 2.5, 0.15, np.array([4, 15]), 0.001


class Boosting:
    def __init__(self, plan: Plan, layout: AdditiveLayout, histograms: Histograms) -> None:
        self._layout, self._histograms = layout, histograms
        self._regression = plan.task.kind == "regression"
        rounds = plan.rounds - (plan.training.calibration_rounds or 0)
        self._counting = 1 + (rounds >= MANY_ROUNDS)
        shares = CURVATURE_AT if rounds >= MANY_ROUNDS else CURVATURE_AT[:1]
        self._curvature_at = {self._counting + max(2, round(share * rounds)) for share in shares}
        self._averaged_from = self._counting + AVERAGED_FROM * rounds
        # This rate is stable even if all columns are alike.
        self._rate = min(2 / len(layout.terms), PACE)
        self._momentum = min(1 - self._rate / PACE, MOST_MOMENTUM)

    def start(self) -> State:
        layout = self._layout
        lines = np.zeros((layout.nodes + 1, layout.logits))
        first = [*map(knots.first_knots, layout.terms), np.ones(1)]
        return {
            # For each knot, its emphasis: the factor on a row's share in it.
            "knots": np.concatenate(first).astype(np.float64),
            "asked": np.array([Asked.COUNTS], np.uint8),
            "reach": np.array([SPAN if self._regression else 1.0]),
            **dict.fromkeys(("counts", "filled"), np.zeros(len(lines))),
            "error": np.array([SPAN / 3]),  # a number's usual one
            "evidence": np.zeros(len(layout.terms)),
            # `seen` is what all sums so far suggest, before smoothing.
            **dict.fromkeys(("model", "average", "step", "seen", "curvature"), lines),
            # `blur` is the noise's variance in `curvature`, and `left` its share in `seen`.
            **dict.fromkeys(("steps", "averaged", "length", "blur", "left"), np.zeros(1)),
        }

    def apply(
        self, state: State, number: int, total: np.ndarray, noise: float, declared: int
    ) -> State:
        """`total` is the sum of round `number` over so many units, with this noise on each."""
        asked = asked_in(state)
        if asked is Asked.COUNTS:
            changes = self._counted(state, total, noise, declared, last=number == self._counting)
        elif asked is Asked.CURVATURE:
            changes = self._curvature(state, total, noise, first=number == min(self._curvature_at))
        else:
            changes = self._stepped(state, total, noise, averages=number > self._averaged_from)
            if self._regression:
                changes |= self._next_reach(state | changes, total[-2:], noise)
        following = Asked.CURVATURE if number + 1 in self._curvature_at else Asked.RESIDUALS
        following = Asked.COUNTS if number < self._counting else following
        return state | changes | {"asked": np.array([following], np.uint8)}

    def _counted(
        self, state: State, total: np.ndarray, noise: float, declared: int, last: bool
    ) -> State:
        """The first rounds find the knots, and the model that knows only the mean label."""
        layout, flags = self._layout, state["knots"] > 0
        total, noise = total * self._histograms.count_length, noise * self._histograms.count_length
        counts = np.zeros(len(flags))
        counts[flags] = total[: -layout.logits]
        enough = max(KNOT_NOISES / self._counting * noise, KNOT_RECORDS)
        choose = knots.thinned if last else knots.refined
        chosen = [
            choose(term, flags[term.span], counts[term.span], enough) for term in layout.terms
        ]
        kept = np.concatenate([*chosen, [True]])
        if not last:
            return {"knots": kept.astype(np.float64)}

        # The declared size is the better count, unless the noised one clearly contradicts it.
        count = max(float(np.clip(declared, counts[-1] - 2 * noise, counts[-1] + 2 * noise)), 1)
        likely, filled = np.append(np.zeros(layout.nodes), count), np.ones(len(flags))
        for term, own in zip(layout.terms, chosen, strict=True):
            near, merged = (knots.onto_knots(x[term.span], own) for x in (counts, flags))
            found = knots.likely_counts(near, merged * noise**2, count)
            likely[term.span][own], filled[term.span][own] = found
            if any(axis.curve_nodes for axis in term.axes):  # its neighbours hold a knot in place
                filled[term.span][: term.curve_nodes or None] = 1
        plenty = max(PLENTY_NOISES * noise, PLENTY_SHARE * count)
        emphasis = kept * np.sqrt(plenty / np.maximum(likely, plenty))
        emphasis[-1] = INTERCEPT_EMPHASIS
        # About that of a row, as most lie between two knots.
        length = math.sqrt(0.8 * emphasis**2 @ likely / count)
        model, curvature = np.zeros_like(state["model"]), np.zeros_like(state["model"])
        model[-1], each = self._constant_model(total[-layout.logits :] / count, noise / count)
        curvature[-1] = count * each / length
        cells = {
            "knots": emphasis,
            "counts": likely,
            "filled": filled,
            "length": np.array([length]),
        }
        return cells | {"model": model, "average": model, "curvature": curvature}

    def _constant_model(self, means: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
        """Its logits, and about the curvature of a record there."""
        if self._regression:
            return SPAN * means.clip(-1, 1), np.array([1 / SPAN])
        exclusive = self._histograms.exclusive
        least = min(max(noise, 1e-4), 1 / max(len(means), 2))
        rates = (means * (1 if exclusive else math.sqrt(len(means)))).clip(least, 1 - least)
        return np.log(rates if exclusive else rates / (1 - rates)), np.minimum(rates, 1 - rates)

    def _curvature(self, state: State, total: np.ndarray, noise: float, first: bool) -> State:
        scale = self._histograms.curvature_scale * float(state["reach"][0])
        found, gain = _on_lines(state, total) / scale, 1.0 if first else CURVATURE_GAIN
        curvature = state["curvature"] + gain * (found - state["curvature"])
        blur = (1 - gain) ** 2 * state["blur"] + (gain * noise / scale) ** 2 + 1e-6
        if first:  # until now it was a guess, and that is still worth something
            guess = state["curvature"][-1]
            trust = guess**2 / (guess**2 + 9 * blur / state["knots"][-1] ** 2)
            curvature[-1] = np.maximum(guess + trust * (curvature[-1] - guess), guess / 10)
        else:
            curvature[-1] = np.maximum(curvature[-1], state["curvature"][-1] / 2)
        return {"curvature": curvature, "blur": blur}

    def _stepped(self, state: State, total: np.ndarray, noise: float, averages: bool) -> State:
        model, curvature, reach = state["model"], _likely_curvature(state), state["reach"]
        suggested = model + _on_lines(state, total) / curvature
        # Later rounds count more, as the other terms have settled by then.
        gain = np.maximum(2 / (state["steps"] + 2), state["left"] / (state["left"] + 1))
        seen = state["seen"] + gain * (suggested - state["seen"])
        left = (1 - gain) ** 2 * state["left"] + gain**2
        # Values are smoothed in logits, or in about twice a number's usual error.
        unit = 2 * state["error"] if self._regression else 1.0
        scatter = 1.5 * curvature / state["length"]
        scatter *= state["error"] ** 2 / reach if self._regression else 1
        precisions = (unit * curvature) ** 2 / (scatter + left * (noise / _emphasis(state)) ** 2)
        # A level without records has only noise to show.
        precisions *= state["filled"][:, None]

        target, evidence = suggested.copy(), np.empty_like(state["evidence"])
        for at, term in enumerate(self._layout.terms):
            parts = (x[term.span] for x in (seen / unit, suggested, precisions, curvature))
            target[term.span], evidence[at] = self._smoothed(state, term, *parts)
        move = (target - model).clip(-MOST_STEP, MOST_STEP)
        step = self._momentum * state["step"] + self._rate * move
        model, weight = model + step, averages / reach**2
        averaged = state["averaged"] + weight
        share = weight / averaged if averages else 1
        average = state["average"] + share * (model - state["average"])
        found = {"model": model, "step": step, "average": average, "averaged": averaged}
        return found | {
            "evidence": evidence,
            "seen": seen,
            "left": left,
            "steps": state["steps"] + 1,
        }

    def _smoothed(
        self,
        state: State,
        term: Term,
        seen: np.ndarray,
        suggested: np.ndarray,
        precisions: np.ndarray,
        curvature: np.ndarray,
    ) -> tuple[np.ndarray, float]:
        """The term's values at all of its nodes, and the evidence that it has an effect."""
        evidence = []
        flags, values = state["knots"][term.span] > 0, np.empty_like(seen)
        counts, kept = state["counts"][term.span], np.flatnonzero(flags)
        shapes = covariances(term, flags, counts)
        unseen = state["filled"][term.span][kept] <= knots.LEAST_FILLED
        for logit in range(self._layout.logits):
            own = kept, logit
            smoother = Smoother(shapes, seen[own], precisions[own], len(self._layout.terms))
            found = smoother(suggested[own])
            evidence.append(smoother.evidence)
            # A level that may have no records is taken for an average one.
            found[unseen] = np.average(found, weights=counts[kept])
            found -= found @ curvature[own] / curvature[own].sum()
            values[:, logit] = np.interp(np.arange(len(flags)), kept, found)
        return values, np.logaddexp.reduce(evidence) - np.log(len(evidence))

    def _next_reach(self, state: State, sizes: np.ndarray, noise: float) -> State:
        """`sizes` are the weighted sums of the errors' sizes and of their tail, as last bounded."""
        count = state["counts"][-1] / state["length"][0] * state["knots"][-1]
        (size, tail), noise = sizes / count, noise / count
        allowed = np.clip(TAIL_SHARE * size, *(TAIL_NOISES * noise)) + LEAST_TAIL
        tail = max(tail / allowed, 0) ** (1 / TAIL_POWER)
        trust = 0.7 / (1 + (15 * noise) ** 2)
        factor = np.clip(np.maximum(REACH * size, tail), 0.1, 2) ** trust
        reach = (state["reach"] * factor).clip(1e-5, 2 * SPAN)
        ratio = state["reach"] / reach
        usual = np.clip(size + noise, 0.05, 1 / 3) * np.minimum(state["reach"], 2 * reach)
        scaled = {key: state[key] * ratio**2 for key in ("blur", "left")}
        return scaled | {"reach": reach, "curvature": state["curvature"] * ratio, "error": usual}


def _emphasis(state: State) -> np.ndarray:
    return np.where(state["knots"], state["knots"], 1)[:, None]


def _on_lines(state: State, total: np.ndarray) -> np.ndarray:
    lines, flags = np.zeros_like(state["model"]), state["knots"] > 0
    lines[flags] = total.reshape(-1, lines.shape[1])[: np.count_nonzero(flags)]
    return lines / _emphasis(state)


def _likely_curvature(state: State) -> np.ndarray:
    """Where noise hides it, a knot is taken to be like the rest. Too much only slows a step."""
    measured, counts = state["curvature"], state["counts"][:, None]
    usual = np.maximum(counts, 1) / counts[-1] * measured[-1]
    if not state["blur"]:
        return usual
    trust = usual**2 / (usual**2 + state["blur"] / _emphasis(state) ** 2)
    doubt = usual * np.sqrt(trust * (1 - trust))
    return np.maximum(usual + trust * (measured - usual), usual / 10) + doubt
