"""Digests of the files that a plan names, so that approving the plan also approves them."""

import hashlib
from pathlib import Path

from veilfed.errors import VeilfedError
from veilfed.plan.model import LoraPlan
from veilfed.plan.plan import Plan
from veilfed.plan.user_code import source_files

# Never *.bin or *.py: those are pickles and code.
BASE_MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")


def pinned_files(plan: Plan) -> dict[str, str]:
    """SHA-256 by name. Names are as the plan has them, so every party finds the same."""
    models = [plan.model, *plan.site_models.values()]
    references = [reference for model in models for reference in (model.factory, model.loss)]
    if ":" in plan.aggregation.strategy:
        references.append(plan.aggregation.strategy)
    files = {
        path.relative_to(plan.folder).as_posix(): path
        for reference in filter(None, references)
        for path in source_files(plan.folder, reference).values()
    }
    for name in filter(None, [plan.aggregation.public_data, *(model.weights for model in models)]):
        path = plan.folder / name
        inside = path.rglob("*") if path.is_dir() else [path]
        for file in (file for file in inside if not file.is_dir()):
            files[(Path(name) / file.relative_to(path)).as_posix()] = file
    for lora in filter(None, (model.lora for model in models)):
        folder = base_model_folder(lora, plan.folder)
        for pattern in BASE_MODEL_FILES:
            files |= {f"{lora.base}/{path.name}": path for path in folder.glob(pattern)}
    return {name: file_digest(path) for name, path in sorted(files.items())}


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise VeilfedError(f"Cannot read {path}, which the plan names: {error.strerror}.") from None


def base_model_folder(lora: LoraPlan, plan_folder: Path) -> Path:
    """The folder of that name beside the plan, or else the hub's model, fetched once."""
    folder = plan_folder / lora.base
    if not folder.is_dir():
        folder = _from_hub(lora.base, folder)
    if not (folder / "config.json").is_file() or not any(folder.glob("model*.safetensors")):
        raise VeilfedError(
            f"model.lora.base: {folder} needs config.json and model.safetensors. Save the model "
            "there with save_pretrained()."
        )
    return folder


def _from_hub(name: str, tried: Path) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise VeilfedError("model.lora needs peft: pip install 'veilfed[lora]'.") from None
    try:
        return Path(snapshot_download(name, allow_patterns=list(BASE_MODEL_FILES)))
    except Exception as error:  # the hub's client passes on its HTTP library's errors
        raise VeilfedError(
            f"model.lora.base: {tried} is not a folder, and {name!r} could not be fetched from "
            f"the Hugging Face hub ({type(error).__name__}). Check the name and the network."
        ) from error
