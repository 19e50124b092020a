"""Digests of the files that a plan names, so that approving the plan also approves them."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from veilfed.agreement.files import read_text, sha256_of
from veilfed.errors import VeilfedError
from veilfed.plan.loading import MODEL_SOURCES
from veilfed.plan.model import ModelPlan
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import source_files

# Never *.bin or *.py: those are pickles and code.
BASE_MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")
PREPROCESSING_FILE = "preprocessor_config.json"
TOKENIZER_FILES = ("config.json", "*token*.json", "vocab.*", "merges.txt", "*.model")


def pinned_files(plan: Plan) -> dict[str, str]:
    """SHA-256 by name. Names are as the plan has them, so every party finds the same."""
    models = [plan.model, *plan.site_models.values()]
    files: dict[str, Path] = {}
    for name in filter(None, [plan.aggregation.public_data, *(model.weights for model in models)]):
        path = plan.folder / name
        inside = path.rglob("*") if path.is_dir() else [path]
        for file in (file for file in inside if not file.is_dir()):
            files[(Path(name) / file.relative_to(path)).as_posix()] = file
    for model in (model for model in models if model.pretrained):
        folder = pretrained_folder(model, plan.folder)
        files |= _files_in(folder, str(model.pretrained), _files_of(model))
    if plan.task.text_column and (tokenizer := plan.task.text_column.tokenizer):
        folder = _folder_or_hub("tokenizer", tokenizer, plan.folder, TOKENIZER_FILES)
        files |= _files_in(folder, tokenizer, TOKENIZER_FILES)
    digests = code_digests(plan) | {name: sha256_of(path) for name, path in files.items()}
    return dict(sorted(digests.items()))


def code_digests(plan: Plan) -> dict[str, str]:
    return {
        path.relative_to(plan.folder).as_posix(): sha256_of(path)
        for reference in plan.own_code
        for path in source_files(plan.folder, reference).values()
    }


def check_backbone(plan: Plan, trained: Plan, pinned: Mapping[str, str]) -> None:
    """A saved model lacks its encoder, and another would give wrong answers unnoticed."""
    if not (name := trained.model.backbone):
        return
    for key in MODEL_SOURCES["backbone"]:
        if getattr(plan.model, key) != (own := getattr(trained.model, key)):
            raise VeilfedError(f"The model was trained with model.{key} = {own!r}. Set the same.")
    found = _files_in(pretrained_folder(plan.model, plan.folder), name, _files_of(plan.model))
    if any(pinned.get(file) != sha256_of(path) for file, path in found.items()):
        raise VeilfedError(
            f"The files of {name} are not those that this run was trained on, so its model would "
            "give wrong answers. Put that version in a folder of this name beside the plan."
        )


def pretrained_folder(model: ModelPlan, plan_folder: Path) -> Path:
    key = "model.lora.base" if model.lora else "model.backbone"
    folder = _folder_or_hub(key, str(model.pretrained), plan_folder, _files_of(model))
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise VeilfedError(
            f"{key}: {folder} needs config.json and model.safetensors. Save the model there with "
            "save_pretrained()."
        )
    if unpinned := _other_weights(folder):
        raise VeilfedError(
            f"{key}: {folder} would also load {unpinned[0]}, which approval does not cover. Merge "
            "any adapter, and save the model to a new folder with save_pretrained()."
        )
    return folder


def _files_of(model: ModelPlan) -> tuple[str, ...]:
    return BASE_MODEL_FILES + (PREPROCESSING_FILE,) * bool(model.backbone)


def _other_weights(folder: Path) -> list[str]:
    """What transformers would load from the folder, beyond the pinned files."""
    names = [path.name for path in folder.glob("adapter_config.json")]
    for index in folder.glob("model.safetensors.index.json"):
        try:
            names += map(str, json.loads(read_text(index))["weight_map"].values())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise VeilfedError(f"{index} is damaged. Save the model again.") from None
    return sorted(set(names) - {path.name for path in folder.glob("model*.safetensors")})


def _files_in(folder: Path, name: str, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {f"{name}/{path.name}": path for pattern in patterns for path in folder.glob(pattern)}


def _folder_or_hub(key: str, name: str, plan_folder: Path, patterns: tuple[str, ...]) -> Path:
    """The folder of that name beside the plan, or else the hub's files, fetched once."""
    folder = plan_folder / name
    if folder.is_dir():
        return folder
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise VeilfedError(f"{key} needs an extra: pip install 'veilfed[lora]'.") from None
    try:
        return _fetched(snapshot_download, name, patterns)
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        raise VeilfedError(
            f"{key}: {folder} is not a folder, and {name!r} could not be fetched from the "
            f"Hugging Face hub ({type(error).__name__}). Check the name and the network."
        ) from error


@cache
def _fetched(download: Callable[..., str], name: str, patterns: tuple[str, ...]) -> Path:
    """Once in a process, so that the files that are pinned are those that are loaded."""
    return Path(download(name, allow_patterns=list(patterns)))
