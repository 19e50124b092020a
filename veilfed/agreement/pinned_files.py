"""Digests of the files that a plan names, so that approving the plan also approves them."""

import json
from pathlib import Path

from veilfed.agreement.files import read_text, sha256_of
from veilfed.errors import VeilfedError
from veilfed.plan.model import LoraPlan
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import source_files

# Never *.bin or *.py: those are pickles and code.
BASE_MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")
TOKENIZER_FILES = ("config.json", "*token*.json", "vocab.*", "merges.txt", "*.model")


def pinned_files(plan: Plan) -> dict[str, str]:
    """SHA-256 by name. Names are as the plan has them, so every party finds the same."""
    models = [plan.model, *plan.site_models.values()]
    files = {
        path.relative_to(plan.folder).as_posix(): path
        for reference in plan.own_code
        for path in source_files(plan.folder, reference).values()
    }
    for name in filter(None, [plan.aggregation.public_data, *(model.weights for model in models)]):
        path = plan.folder / name
        inside = path.rglob("*") if path.is_dir() else [path]
        for file in (file for file in inside if not file.is_dir()):
            files[(Path(name) / file.relative_to(path)).as_posix()] = file
    for lora in filter(None, (model.lora for model in models)):
        files |= _files_in(base_model_folder(lora, plan.folder), lora.base, BASE_MODEL_FILES)
    if plan.task.text_column and (tokenizer := plan.task.text_column.tokenizer):
        folder = _folder_or_hub("tokenizer", tokenizer, plan.folder, TOKENIZER_FILES)
        files |= _files_in(folder, tokenizer, TOKENIZER_FILES)
    return {name: sha256_of(path) for name, path in sorted(files.items())}


def base_model_folder(lora: LoraPlan, plan_folder: Path) -> Path:
    folder = _folder_or_hub("model.lora.base", lora.base, plan_folder, BASE_MODEL_FILES)
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise VeilfedError(
            f"model.lora.base: {folder} needs config.json and model.safetensors. Save the model "
            "there with save_pretrained()."
        )
    if unpinned := _other_weights(folder):
        raise VeilfedError(
            f"model.lora.base: {folder} would also load {unpinned[0]}, which approval does not "
            "cover. Merge any adapter, and save the model to a new folder with save_pretrained()."
        )
    return folder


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
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        raise VeilfedError(
            f"{key}: {folder} is not a folder, and {name!r} could not be fetched from the "
            f"Hugging Face hub ({type(error).__name__}). Check the name and the network."
        ) from error
