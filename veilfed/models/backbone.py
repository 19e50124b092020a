"""A pretrained Hugging Face encoder as fixed features, under a head and perhaps its top blocks."""

import copy
import inspect
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from veilfed.agreement.files import read_text
from veilfed.agreement.pinned_files import PREPROCESSING_FILE, pretrained_folder
from veilfed.data.tasks import task_for
from veilfed.errors import VeilfedError
from veilfed.models.builtin import WithFeatures, dense_layers
from veilfed.models.lora import quiet
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import describe_failure

# The length of a record's features, whatever the encoder, so that one learning rate suits all.
FEATURES_NORM = 4.0
_FINAL_NORMS = ("layernorm", "final_layer_norm", "norm")
_BILINEAR = 2  # as Pillow numbers it


def build_backbone(plan: Plan) -> nn.Module:
    model, task = plan.model, task_for(plan.task)
    if plan.task.is_dense:
        remedy = "[model.lora]" if plan.task.columns else 'name = "unet", or your own factory'
        raise VeilfedError(f"model.backbone gives one answer a record. Use {remedy}.")
    try:
        import transformers
    except ImportError:
        raise VeilfedError(
            "model.backbone needs transformers: pip install 'veilfed[lora]'."
        ) from None
    folder, shape, is_text = (
        pretrained_folder(model, plan.folder),
        task.input_shape,
        plan.task.text_column,
    )
    is_image = isinstance(shape, tuple) and len(shape) == 3 and shape[0] in (1, 3)
    if is_text and model.resolution:
        raise VeilfedError("model.resolution is for images. A text column has its own length.")
    if not (is_text or is_image):
        raise VeilfedError(
            f"model.backbone takes a text column, or images of the shape [1 or 3 channels, height, "
            f"width], and a record has the shape {shape}."
        )
    try:
        with quiet(transformers.logging):
            # In older releases, only the eager one does not look at the whole batch's mask.
            options = {"attn_implementation": "eager"} if is_text else {}
            encoder = transformers.AutoModel.from_pretrained(
                folder, use_safetensors=True, trust_remote_code=False, **options
            )
        if (encoder.main_input_name == "input_ids") != bool(is_text):
            raise ValueError(f"it does not take {'text' if is_text else 'images'}")
        features = FrozenEncoder(
            encoder.float(), None if is_text else Preprocessing(folder, model.resolution)
        )
        shapes = shape if isinstance(shape, dict) else {"images": shape}
        example = {
            name: torch.ones(2, *each, dtype=torch.long if is_text and name != "features" else None)
            for name, each in shapes.items()
        }
        with torch.no_grad():
            width = features(**example).shape[1]
            layers = dense_layers(width, model.hidden or (), task.outputs, model.norm)
            if not model.hidden:
                layers[-1].weight.zero_()  # type: ignore[operator]
            head: nn.Module = nn.Sequential(*layers)
            if model.top_blocks:
                head = TopBlocks(features, model.top_blocks, model.top_rank, head, example)
    except Exception as error:  # transformers raises many kinds for a bad model
        raise VeilfedError(
            f"model.backbone: cannot use {model.backbone}: {describe_failure(error)}."
        ) from error
    return WithFeatures(features, head)


class Preprocessing(nn.Module):
    """The encoder's own resizing, cropping and scaling, of images whose values run from 0 to 1."""

    def __init__(self, folder: Path, resolution: int | None) -> None:
        super().__init__()
        own = json.loads(read_text(folder / PREPROCESSING_FILE))
        size, crop = own["size"], own.get("crop_size") if own.get("do_center_crop") else None
        self._keeps_aspect = isinstance(size, dict) and "shortest_edge" in size
        self._keeps_aspect |= isinstance(size, int) and bool(crop or own.get("crop_pct"))
        resized, cropped = _side(size), _side(crop or size)
        if own.get("crop_pct") and not crop:
            resized = int(resized / own["crop_pct"])
        self._cropped = resolution or cropped
        self._resized = round(resized * self._cropped / cropped)
        self._mode = "bilinear" if own.get("resample") == _BILINEAR else "bicubic"
        scales = own.get("do_normalize", True)
        self._mean: list[float] = own["image_mean"] if scales else [0.0]
        self._std: list[float] = own["image_std"] if scales else [1.0]
        self._factor = 255 * (
            own.get("rescale_factor", 1 / 255) if own.get("do_rescale", True) else 1
        )

    def forward(self, images: Tensor) -> Tensor:
        sides = images.shape[2:]
        size = [
            self._resized * side // min(sides) if self._keeps_aspect else self._resized
            for side in sides
        ]
        images = F.interpolate(images, size, mode=self._mode, antialias=True).clamp(0, 1)
        top, left = ((side - self._cropped) // 2 for side in size)
        images = images[:, :, top : top + self._cropped, left : left + self._cropped]
        mean, std = (images.new_tensor(each).reshape(-1, 1, 1) for each in (self._mean, self._std))
        return (images.expand(-1, 3, -1, -1) * self._factor - mean) / std


def _side(size: Any) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]


class FrozenEncoder(nn.Module):
    """Never in training mode, and never in a saved model: a run pins its files instead.

    Once `TopBlocks` has taken some of its blocks, it gives what enters those, and does not pool.
    """

    def __init__(self, encoder: nn.Module, preprocessing: Preprocessing | None) -> None:
        super().__init__()
        self.encoder, self.preprocessing = encoder.requires_grad_(False).eval(), preprocessing
        takes = inspect.signature(encoder.forward).parameters
        self._options = (
            {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        )
        self.register_state_dict_post_hook(_forget)

    def train(self, mode: bool = True) -> "FrozenEncoder":
        return super().train(False)

    def forward(self, images: Tensor | None = None, **named: Tensor) -> Tensor | dict[str, Tensor]:
        beside = {name: values for name, values in named.items() if name != "input_ids"}
        try:
            return pooled(self.hidden(images, named), **beside)
        except _Reached as reached:
            return {"hidden": reached.args[0], **beside}

    def hidden(self, images: Tensor | None, named: dict[str, Tensor]) -> Tensor:
        if self.preprocessing is None:
            return self.encoder(
                input_ids=named["input_ids"], attention_mask=named["attention_mask"]
            )[0]
        return self.encoder(pixel_values=self.preprocessing(images), **self._options)[0]

    @property
    def blocks(self) -> nn.ModuleList:
        count = getattr(self.encoder.config, "num_hidden_layers", None)
        for module in self.encoder.modules():
            if isinstance(module, nn.ModuleList) and len(module) == count:
                return module
        raise ValueError("it has no list of transformer blocks. Leave top_blocks out")


def _forget(module: nn.Module, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        del state[name]


def pooled(
    hidden: Tensor, attention_mask: Tensor | None = None, features: Tensor | None = None
) -> Tensor:
    """A text's mean token; an image's class token and its mean patch; or a feature map's mean."""
    if attention_mask is not None:
        parts = [(hidden * attention_mask[..., None]).sum(1)]
    else:
        parts = (
            [hidden.mean((2, 3))] if hidden.dim() == 4 else [hidden[:, 0], hidden[:, 1:].mean(1)]
        )
    joined = torch.cat([F.layer_norm(part, part.shape[1:]) for part in parts], 1)
    joined = joined * (FEATURES_NORM / math.sqrt(joined.shape[1]))
    return joined if features is None else torch.cat([joined, features], 1)


class _Reached(Exception):
    """Carries what enters the first of the top blocks out of the encoder's own forward."""


class _Stop(nn.Module):
    def forward(self, *arguments: Any, **named: Any) -> Tensor:
        raise _Reached(next(v for v in (*arguments, *named.values()) if isinstance(v, Tensor)))


class TopBlocks(nn.Module):
    """Takes an encoder's last blocks from it, and is held to giving what they gave."""

    def __init__(
        self,
        encoder: FrozenEncoder,
        count: int,
        rank: int,
        head: nn.Module,
        example: dict[str, Tensor],
    ) -> None:
        super().__init__()
        blocks = encoder.blocks
        if count > len(blocks):
            raise ValueError(f"it has {len(blocks)} blocks, and top_blocks is {count}")
        if "attention_mask" in example:
            example["attention_mask"][1, 1:] = 0
        expected = encoder(**example)
        norms = (getattr(encoder.encoder, name, None) for name in _FINAL_NORMS)
        self.blocks = nn.ModuleList(blocks[-count:]).requires_grad_(not rank)
        self.norm = copy.deepcopy(next(filter(None, norms), nn.Identity()))
        self.head: nn.Module = nn.Identity()
        for at in range(len(blocks) - count, len(blocks)):
            blocks[at] = _Stop()
        same = False
        with suppress(TypeError, RuntimeError):
            same = torch.allclose(self.eval()(**encoder(**example)), expected, atol=1e-4)
        if not same:
            raise ValueError("its top blocks do not run by themselves. Leave top_blocks out")
        self.head = head
        for layer in list(self.blocks.modules()) if rank else ():
            for name, child in layer.named_children():
                if isinstance(child, nn.Linear):
                    setattr(layer, name, LowRankLinear(child, rank))

    def forward(self, hidden: Tensor, **beside: Tensor) -> Tensor:
        masks = (
            [(beside["attention_mask"][:, None, None] - 1.0) * 1e9]
            if "attention_mask" in beside
            else []
        )
        for block in self.blocks:
            found = block(hidden, *masks)
            hidden = found if isinstance(found, Tensor) else found[0]
        return self.head(pooled(self.norm(hidden), **beside))


class LowRankLinear(nn.Module):
    """A frozen layer with a trained update of low rank (Hu et al., 2021), which starts at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, values: Tensor) -> Tensor:
        return self.base(values) + self.up(self.down(values))
