"""The [model] table: which model is trained, where it starts, and which parts of it learn."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from veilfed.plan.section import Section, optional
from veilfed.plan.task import TaskPlan
from veilfed.plan.user_code import check_reference

MAX_WIDTH = 16_384
MAX_HIDDEN_LAYERS = 16
MAX_LORA_RANK = 1_024
MAX_PIECES = 256
MAX_PAIRS = 50
LEAST_IMAGE_SIDE = 12
MOST_IMAGE_CHANNELS = 4

Reference = Annotated[str, AfterValidator(check_reference)]
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH)]


class LoraPlan(Section):
    """Low-rank adapters on a Hugging Face text model. Only they and the head are trained."""

    base: str = Field(min_length=1)  # a folder beside the plan, or else a name on the hub
    rank: int = Field(default=8, ge=1, le=MAX_LORA_RANK)
    alpha: float = Field(default=16.0, gt=0)
    targets: tuple[str, ...] = ()  # layer names; peft's choice for the architecture if empty
    last_layers: int | None = Field(default=None, ge=1)  # adapt only this many blocks, from the top
    freeze_a: bool = False  # FFA-LoRA: the random first factor stays fixed


class ModelPlan(Section):
    """With none of name, factory, lora and backbone, the kind of input picks a built-in model."""

    # "module" stands for an nn.Module that is given in Python.
    name: (
        Literal[
            "linear", "mlp", "cnn", "scattering", "unet", "sequence", "text", "additive", "module"
        ]
        | None
    ) = None
    hidden: tuple[Width, ...] | None = Field(default=None, max_length=MAX_HIDDEN_LAYERS)
    norm: bool = False  # per-record norm layers in a built-in model, for sites to keep (FedBN)
    # For "linear" and "mlp" on a table: each number also comes as a curve of so many pieces.
    pieces: int = Field(default=0, ge=0, le=MAX_PIECES)
    pairs: tuple[tuple[str, str], ...] = Field(default=(), max_length=MAX_PAIRS)  # for "additive"
    factory: Reference | None = None
    lora: LoraPlan | None = None
    backbone: str | None = optional(min_length=1)  # a folder beside the plan, or a name on the hub
    resolution: int | None = optional(ge=14, le=1024)  # in place of an image backbone's own
    top_blocks: int = optional(0, ge=0, le=100)  # of the backbone, that are trained too
    top_rank: int = optional(0, ge=0, le=MAX_LORA_RANK)  # with LoRA of this rank, if any
    loss: Reference | None = None
    metric: Reference | None = optional()  # as the loss, but from 0 to 1, and only reported
    weights: str | None = Field(default=None, min_length=1)
    fresh: tuple[str, ...] = ()  # layers that do not take the starting weights, such as a new head
    freeze: tuple[str, ...] = ()  # layers that are not trained

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        given = [
            key for key in ("name", "factory", "lora", "backbone") if getattr(self, key) is not None
        ]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each choose a model: keep one of them")
        if (self.factory or self.lora) and (self.hidden is not None or self.norm):
            raise ValueError(f"hidden and norm shape a built-in model: remove them, or {given[0]}")
        if self.name == "linear" and (self.hidden or self.norm):
            raise ValueError('a linear model has no hidden or norm layers: use name = "mlp"')
        if (self.resolution or self.top_blocks) and not self.backbone:
            raise ValueError('resolution and top_blocks need backbone = "NAME"')
        if self.top_rank and not self.top_blocks:
            raise ValueError("top_rank needs top_blocks, the number of blocks to adapt")
        if self.pieces and (self.is_loaded or self.name not in (None, "linear", "mlp")):
            raise ValueError('pieces are for the built-in "linear" and "mlp": remove them')
        if self.pairs and self.name != "additive":
            raise ValueError('pairs need name = "additive"')
        own_code = self.loss or self.metric
        if self.name == "additive" and (self.hidden or self.norm or own_code or self.freeze):
            raise ValueError("an additive model takes no hidden, norm, loss, metric or freeze")
        if self.fresh and self.weights is None:
            raise ValueError("fresh names layers to leave out of weights, but weights is not set")
        return self

    @property
    def is_loaded(self) -> bool:
        """Whether it comes from code or from a pretrained model, and is no built-in one."""
        return bool(self.factory or self.lora or self.backbone)

    @property
    def metric_name(self) -> str | None:
        """Under which the user's own metric is reported."""
        return self.metric and f"own_{self.metric.rpartition(':')[2]}"

    @property
    def pretrained(self) -> str | None:
        return self.lora.base if self.lora else self.backbone


def builtin_for(task: TaskPlan) -> str:
    """The built-in model that suits the kind of input."""
    if task.text_column is not None:
        return "text"
    if task.kind == "segmentation":
        return "unet"
    if task.max_length:
        return "sequence"
    if task.kind == "survival" and task.columns:
        return "linear"
    if isinstance(task.shape, tuple) and not task.columns and len(task.shape) in (2, 3):
        channels, *sides = (1, *task.shape)[-3:]
        if channels <= MOST_IMAGE_CHANNELS and min(sides) >= LEAST_IMAGE_SIDE:
            return "scattering"
    return "mlp"


def for_module(model: ModelPlan) -> ModelPlan:
    """The table for a run whose model is given in Python, in place of the one that it names."""
    keys = {"loss", "metric", "weights", "fresh", "freeze"}
    kept = model.model_dump(include=keys, exclude_unset=True)
    return ModelPlan(name="module", **kept)
