"""A slope and an offset for each output, and how a saved model comes to carry them.

They go into the weights of the last layer, so that plain PyTorch gives the same risks. A model
that has no such layer keeps them in its file's header.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import safetensors

from veilfed.errors import VeilfedError
from veilfed.models.layout import Layout, TensorSlot

if TYPE_CHECKING:
    from torch import Tensor, nn

HEADER_KEY = "veilfed_calibration"


class OutputLine(NamedTuple):
    slope: float
    offsets: np.ndarray

    def applied(self, outputs: np.ndarray) -> np.ndarray:
        return self.slope * outputs + self.offsets

    def offsets_for(self, width: int) -> np.ndarray:
        """A model may give one logit for two classes."""
        return self.offsets if width == len(self.offsets) else np.diff(self.offsets)

    def header(self) -> dict[str, str]:
        return {HEADER_KEY: json.dumps({"slope": self.slope, "offsets": self.offsets.tolist()})}


class LastLayer(NamedTuple):
    """The outputs are linear in the `scaled` tensors, of which `bias` is added to them."""

    scaled: list[TensorSlot]
    bias: TensorSlot

    def with_line(self, model: np.ndarray, line: OutputLine) -> np.ndarray:
        model = model.copy()
        for slot in self.scaled:
            model[slot.start : slot.stop] *= line.slope
        start, stop = self.bias.start, self.bias.stop
        model[start:stop] += line.offsets_for(stop - start)
        return model


def find_last_layer(
    layout: Layout, model: np.ndarray, logits: Callable[[np.ndarray], np.ndarray], exclusive: bool
) -> LastLayer | None:
    """By trial, on made-up records. Of `exclusive` classes, only the logits' differences count."""
    before = logits(model)
    outputs = before.shape[1]
    line = OutputLine(2.0, np.linspace(1, 2, outputs))
    shapes = [(outputs,), *[(1,)] * (exclusive and outputs == 2)]
    for bias in (slot for slot in reversed(layout) if slot.shape in shapes):
        for scaled in ([slot for slot in layout if slot.layer == bias.layer], list(layout)):
            layer = LastLayer(scaled, bias)
            errors = logits(layer.with_line(model, line)) - line.applied(before)
            if np.abs(errors - exclusive * errors[:, :1]).max() < 1e-3 * (1 + np.abs(before).max()):
                return layer
    return None


def apply_stored_line(model: "nn.Module", path: Path, outputs: int) -> None:
    """From now on the model's outputs follow the line in this file's header, if it has one."""
    with safetensors.safe_open(path, "numpy") as file:
        stored = (file.metadata() or {}).get(HEADER_KEY)
    if stored is None:
        return
    try:
        fields = json.loads(stored)
        line = OutputLine(
            float(fields["slope"]), np.array(fields["offsets"], float).reshape(outputs)
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        raise VeilfedError(f"The calibration in the header of {path} is damaged.") from None
    model.register_forward_hook(_OnOutputs(line))


class _OnOutputs:
    """A class, unlike a closure, lets users copy and save the module."""

    def __init__(self, line: OutputLine) -> None:
        self._line = line

    def __call__(self, model: "nn.Module", inputs: Any, outputs: Any) -> Any:
        if isinstance(outputs, Mapping):
            outputs["logits"] = self._applied(outputs["logits"])  # type: ignore[index]
            return outputs
        if isinstance(outputs, tuple | list):
            return self._applied(outputs[0]), *outputs[1:]
        return self._applied(outputs)

    def _applied(self, logits: "Tensor") -> "Tensor":
        width = logits[0].numel() if logits.dim() > 1 else 1
        offsets = logits.new_tensor(self._line.offsets_for(width))
        return self._line.slope * logits + offsets.reshape(logits.shape[1:])
