"""What every table of a plan has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def optional(default: Any = None, **limits: Any) -> Any:
    """A key that a stored plan leaves out while it is unused, as plans from before it do."""
    return Field(default=default, exclude_if=lambda value: value == default, **limits)
