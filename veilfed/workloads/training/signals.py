"""A site's two FedDAAW signals: measuring them, and reading them back from its ledger."""

import json
from dataclasses import asdict
from functools import lru_cache
from typing import Any

import numpy as np

from dp.gate import Spend
from feddaaw.checks import check_counts, from_fields
from feddaaw.errors import FeddaawError
from feddaaw.signals import Signal, accuracy_from_counts, cosine
from feddaaw.standing import Standing
from secure_agg.errors import PeerError
from veilfed.federation.job import Job
from veilfed.models.layout import Layout, TensorSlot
from veilfed.workloads.training.private_records import Holding


def measure(
    spend: Spend,
    job: Job,
    holding: Holding,
    standing: Standing,
    received: np.ndarray,
    trained: np.ndarray | None,
) -> dict[str, Any]:
    """The `signals` of a spend. `trained` is given only where it is private on its own."""
    signals: dict[str, Any] = {}
    if spend.may_validate and spend.terms.validation:
        # The choice of model follows from earlier releases, so it costs nothing.
        model = (
            trained if trained is not None and job.weighting.scores_trained(standing) else received
        )
        counts = holding.score_counts(spend, model)
        accuracy, deviation, doubt = accuracy_from_counts(
            counts, spend.terms.validation.noise_std, job.task.chance
        )
        signals |= {
            "scored": "received" if model is received else "trained",
            "counts": counts.round(3).tolist(),
            "accuracy": accuracy,
            "deviation": deviation,
            "doubt": doubt,
        }
    if trained is not None and job.weighting.uses_signals:
        first = first_layer(holding.learner.layout)
        signals["cosine"] = cosine(
            *(model[first.start : first.stop] for model in (received, trained))
        )
    return signals


def first_layer(layout: Layout) -> TensorSlot:
    """The first matrix or kernel. A bias or a class token has too few values for a steady angle."""
    matrices = (slot for slot in layout if sum(side > 1 for side in slot.shape) >= 2)
    return next(matrices, max(layout, key=lambda slot: slot.stop - slot.start))


def read_signal(signals: Any) -> Signal:
    """Raises FeddaawError unless `signals` has the form that `measure` gives."""
    if not isinstance(signals, dict):
        raise FeddaawError("signals must be a table")
    if signals.get("accuracy") is None:
        return Signal(cosine=signals.get("cosine"))
    if signals.get("scored") not in ("received", "trained"):
        raise FeddaawError('an accuracy must be of the "received" or the "trained" model')
    check_counts(signals.get("counts"))
    return Signal(
        signals["accuracy"],
        signals.get("deviation", -1),
        signals.get("doubt", -1),
        signals["scored"] == "trained",
        signals.get("cosine"),
    )


def to_note(standing: Standing) -> bytes:
    """A site signs this with its keys, so the whole cohort sees it unforged."""
    return json.dumps(asdict(standing), separators=(",", ":")).encode()


@lru_cache(maxsize=256)
def from_note(note: bytes) -> Standing:
    try:
        return from_fields(Standing, json.loads(note))
    except (ValueError, RecursionError, FeddaawError):
        raise PeerError("A site's standing is malformed.") from None
