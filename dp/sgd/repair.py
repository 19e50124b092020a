"""Changes that let an ordinary model train privately. Every trainable tensor keeps its name."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from dp.errors import DpError
from dp.sgd.batch import Batch
from dp.sgd.objective import root_logger_kept, seeded_torch

MOST_GROUPS = 32
# With fewer channels in a group, normalising erases most of what tells records apart.
LEAST_GROUP_CHANNELS = 4


def make_trainable(model: nn.Module, example: Batch) -> tuple[nn.Module, list[str]]:
    """Repair the model in place; return it with one line for each change.

    Load starting weights and freeze layers first: both decide what becomes of a BatchNorm.
    """
    changes = []
    with seeded_torch(0):
        if any(value.is_floating_point() and value.dtype != torch.float32 for value in _all(model)):
            model.float()
            changes.append("The model now computes in float32, where norms are exact enough.")
        axes = _input_axes(model, example)
        replacements: dict[nn.Module, nn.Module] = {}
        for name, layer in list(model.named_modules(remove_duplicate=False)):
            if layer not in replacements:
                replacements[layer], change = _repaired(layer, axes.get(layer, 2))
                if change:
                    changes.append(f"{name or 'The model'} ({type(layer).__name__}) {change}.")
            if not name:
                model = replacements[layer]
            elif replacements[layer] is not layer:
                model.set_submodule(name, replacements[layer])
    return model, changes


def _all(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _input_axes(model: nn.Module, example: Batch) -> dict[nn.Module, int]:
    """How many axes each BatchNorm's input has. The same pass gives lazy layers their shapes."""
    axes: dict[nn.Module, int] = {}
    lazy = any(nn.parameter.is_lazy(value) for value in _all(model))
    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
    if not norms and not lazy:
        return axes
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: axes.update({layer: args[0].dim()}))
        for layer in norms
    ]
    modes = {layer: layer.training for layer in model.modules()}
    inputs = example.rows([0, -1]).to(_all(model)[0].device).inputs
    try:
        with torch.no_grad():
            model.eval()(**inputs) if isinstance(inputs, dict) else model.eval()(inputs)
    except Exception as error:
        raise DpError(
            f"The model fails on made-up records: {type(error).__name__}: {error}. "
            "Check that it takes inputs of the plan's shape."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
        for layer, training in modes.items():
            layer.training = training
    return axes


def _repaired(layer: nn.Module, axes: int) -> tuple[nn.Module, str]:
    if isinstance(layer, _BatchNorm) and _stay_fixed not in layer._forward_pre_hooks.values():
        return _without_batch_statistics(layer, axes)
    if isinstance(layer, _InstanceNorm) and layer.track_running_stats:
        layer.track_running_stats = False
        layer.running_mean = layer.running_var = layer.num_batches_tracked = None
        return layer, "no longer keeps running statistics"
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        layer.sparse = False
        if layer.max_norm is not None or layer.scale_grad_by_freq:
            layer.max_norm, layer.scale_grad_by_freq = None, False
            return layer, "no longer rescales the rows that a batch uses"
    if getattr(layer, "_supports_sdpa", False) and hasattr(layer, "set_attn_implementation"):
        _always_mask(layer)
    if (
        type(layer) in (nn.RNN, nn.GRU, nn.LSTM)
        and not layer.proj_size
        and any(parameter.requires_grad for parameter in layer.parameters())
    ):
        return _stepwise(layer), "became Opacus's layer of the same kind, with the same weights"
    return layer, ""


def _without_batch_statistics(layer: _BatchNorm, axes: int) -> tuple[nn.Module, str]:
    channels, mean, variance = layer.num_features, layer.running_mean, layer.running_var
    pretrained = mean is not None and variance is not None and (mean.any() or (variance != 1).any())
    frozen = layer.affine and not layer.weight.requires_grad
    # A subclass may do more than normalise, and a replacement would lose that.
    custom = type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward)
    # Across a flat record's few features, a norm would erase signal; a scale and shift do not.
    if pretrained or frozen or custom or axes == 2 or channels < LEAST_GROUP_CHANNELS:
        if mean is None:
            layer.running_mean, layer.running_var = torch.zeros(channels), torch.ones(channels)
        layer.register_forward_pre_hook(_stay_fixed)
        return layer, "keeps its starting statistics, fixed"
    most = min(MOST_GROUPS, channels // LEAST_GROUP_CHANNELS)
    groups = next(groups for groups in range(most, 0, -1) if channels % groups == 0)
    replacement = nn.GroupNorm(groups, channels, layer.eps, layer.affine)
    replacement.weight, replacement.bias = layer.weight, layer.bias
    return replacement, f"became GroupNorm({groups}, {channels})"


def _always_mask(model: Any) -> None:
    """Hugging Face's models look at the whole batch's mask, to drop it if no row is padded."""
    if not model._can_set_attn_implementation():
        return
    from transformers import AttentionInterface, AttentionMaskInterface

    def mask(**options: Any) -> Tensor:
        never = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return AttentionMaskInterface()["sdpa"](**options | never)

    AttentionInterface.register("always_masked", AttentionInterface()["sdpa"])
    AttentionMaskInterface.register("always_masked", mask)
    model.set_attn_implementation("always_masked")


def _stay_fixed(layer: nn.Module, inputs: Any) -> None:
    """Before every call, so that no later `train()` undoes it."""
    layer.training = False


def _stepwise(layer: nn.Module) -> nn.Module:
    """Torch runs a recurrent layer as one kernel, which hides each record's share."""
    # Opacus takes seconds to import, and most models never get here.
    with root_logger_kept():
        from opacus.layers import DPGRU, DPLSTM, DPRNN

    names = ["input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout"]
    names += ["bidirectional", *(["nonlinearity"] if isinstance(layer, nn.RNN) else [])]
    kind = {nn.RNN: DPRNN, nn.GRU: DPGRU, nn.LSTM: DPLSTM}[type(layer)]
    replacement = kind(**{name: getattr(layer, name) for name in names})
    replacement.to(next(layer.parameters()).device).load_state_dict(layer.state_dict())
    for name, parameter in layer.named_parameters():
        getattr(replacement, name).requires_grad_(parameter.requires_grad)
    # Models often call this, and it means nothing without the fused kernel.
    replacement.flatten_parameters = _nothing
    # Opacus keeps each weight under two names, and hides the second only in a top-level layer.
    replacement._state_dict_hooks.clear()
    replacement.register_state_dict_post_hook(_drop_second_names)
    replacement.register_load_state_dict_pre_hook(_add_second_names)
    return replacement


def _drop_second_names(layer: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for second in layer.old_to_new:
        state.pop(prefix + second, None)


def _add_second_names(layer: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for second, plain in layer.old_to_new.items():
        if prefix + plain in state:
            state[prefix + second] = state[prefix + plain]


def _nothing() -> None:
    pass
