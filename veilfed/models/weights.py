"""Tensors in safetensors files, and the choice of layers by name."""

import json
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import safetensors.torch
from torch import Tensor, nn

from veilfed.agreement.files import write_atomically
from veilfed.errors import VeilfedError
from veilfed.text import listed

FORMAT_VERSION = 1


def read_tensors(path: Path) -> dict[str, Tensor]:
    if path.is_dir():
        raise VeilfedError(f"{path} is a folder. Name the file, such as its model.safetensors.")
    if not path.is_file():
        raise VeilfedError(f"There is no weights file {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("veilfed_version", str(FORMAT_VERSION))
        tensors = safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise VeilfedError(
            f"{path} is not a readable safetensors file ({error}). A PyTorch checkpoint is a "
            "pickle, which veilfed never loads: save it with safetensors.torch.save_model."
        ) from None
    if version != str(FORMAT_VERSION):
        raise VeilfedError(f"{path} has format version {version!r:.20}. Upgrade veilfed.")
    return tensors


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None
) -> None:
    # Copies, because safetensors refuses tied weights, and a plain model wants each of their names.
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    header = {"veilfed_version": str(FORMAT_VERSION), **(metadata or {})}
    write_atomically(path, _with_sorted_header(safetensors.torch.save(copies, header)))


def _with_sorted_header(content: bytes) -> bytes:
    """safetensors lists metadata in a random order, and a seeded run must repeat bit for bit."""
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    text = json.dumps(header, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return b"".join([content[:8], text.encode().ljust(size), memoryview(content)[8 + size :]])


def matching(patterns: Iterable[str], names: Iterable[str], key: str) -> set[str]:
    """The tensors that the patterns name: a layer, a tensor, or either with wildcards."""
    names, chosen = list(names), set()
    for pattern in patterns:
        found = [n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")]
        if not found:
            layers = dict.fromkeys(name.rpartition(".")[0] or name for name in names)
            raise VeilfedError(
                f"{key}: the model has no layer {pattern!r}. It has {listed(layers)}."
            )
        chosen.update(found)
    return chosen


def misfit(model: nn.Module, tensors: Mapping[str, Tensor], fresh: set[str]) -> str | None:
    """Why the tensors do not fill the model, apart from its fresh layers; None if they do."""
    own = model.state_dict(keep_vars=True)
    # One name of a tied weight is enough, and BatchNorm's step counter is often left out.
    covered = {id(value) for name, value in own.items() if name in tensors or name in fresh}
    missing = [
        name
        for name, value in own.items()
        if id(value) not in covered and not name.endswith("num_batches_tracked")
    ]
    if missing:
        return f"it lacks {listed(missing)}; it has {listed(tensors)}"
    for name in (name for name in own if name in tensors and name not in fresh):
        if tensors[name].shape != own[name].shape:
            shapes = tuple(tensors[name].shape), tuple(own[name].shape)
            return f"{name} has shape {shapes[0]} there and {shapes[1]} in the model"
        if isinstance(own[name], nn.Parameter) and not tensors[name].isfinite().all():
            return f"{name} holds values that are not finite"
    return None


def fitting(model: nn.Module, tensors: Mapping[str, Tensor], fresh: set[str]) -> dict[str, Tensor]:
    """The tensors that the model has a place for."""
    return {
        name: tensors[name]
        for name, value in model.state_dict().items()
        if name in tensors and name not in fresh and tensors[name].shape == value.shape
    }
