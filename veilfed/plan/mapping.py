"""A site's own names, codes and units for the plan's columns. The file stays at the site."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from veilfed.errors import VeilfedError
from veilfed.plan.loading import describe_error, read_toml
from veilfed.plan.section import Section
from veilfed.plan.task import MAX_CATEGORIES, MAX_COLUMNS, FileKeys, Value


class MappedColumn(Section):
    name: str | None = None
    values: dict[str, Value] = Field(default={}, max_length=MAX_CATEGORIES)
    missing: list[Value] = Field(default=[], max_length=MAX_CATEGORIES)
    scale: float = 1.0
    offset: float = 0.0
    decimal: Literal[".", ","] | None = None

    @model_validator(mode="before")
    @classmethod
    def _text_means_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _keeps_the_numbers(self) -> Self:
        if not self.scale:
            raise ValueError("a scale of 0 would leave nothing of the column")
        return self


class SiteMapping(FileKeys):
    version: int = Field(default=1, ge=1, le=1)
    file: str = Field(pattern=r"^[^\x00]+$")
    catalog: str | None = Field(default=None, pattern=r"^[^\x00]+$")
    columns: dict[str, MappedColumn] = Field(default={}, max_length=2 * MAX_COLUMNS)


def load_mapping(path: Path) -> SiteMapping:
    tables = read_toml(path, "mapping")
    if "task" in tables:
        raise VeilfedError(
            f"{path} is a plan. Give the records, or a mapping that names their file."
        )
    try:
        return SiteMapping.model_validate(tables)
    except ValidationError as error:
        raise VeilfedError(f"{path}: {describe_error(error, SiteMapping)}") from None
