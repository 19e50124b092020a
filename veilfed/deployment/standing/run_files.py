"""The files of a submitted run. Weights are sent with it; all else must be installed by digest."""

import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from veilfed.agreement.files import sha256_of, write_atomically
from veilfed.agreement.pinned_files import pinned_files
from veilfed.agreement.request import RunRequest
from veilfed.deployment.home import Home, Place
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.text import listed

_SENT = re.compile(r"weights-\d{1,5}\.safetensors")
_PART = r"[A-Za-z0-9_][A-Za-z0-9_. -]{0,99}"
_INSIDE = re.compile(rf"{_PART}(/{_PART}){{0,8}}")


class NotInstalled(VeilfedError):
    """The run can go on once this party has installed the files."""


def install(paths: Sequence[Place], *, home: Place | None = None) -> dict[str, str]:
    """Let submitted runs name these files, or those in these folders. Returns their digests.

    A file of code can then run with this party's rights, so read it first.
    """
    place, digests = Home.at(home), {}
    _ = place.identity
    for path in map(Path, paths):
        for file in (
            (f for f in sorted(path.rglob("*")) if f.is_file()) if path.is_dir() else [path]
        ):
            digests[str(file)] = digest = sha256_of(file)
            _installed(place, digest).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, draft := _installed(place, digest).with_suffix(".part"))
            draft.replace(_installed(place, digest))
    return digests


def for_sending(plan: Plan) -> tuple[Plan, dict[str, str], dict[str, Path]]:
    """The plan with no path of the analyst's in it, its files' digests, and the files to send."""
    sent: dict[str, Path] = {}
    digests = pinned_files(plan)
    tables = plan.model_dump(exclude_unset=True, exclude={"simulation"})
    for model in (tables.get("model", {}), *tables.get("site_models", {}).values()):
        if model.get("weights"):
            name, path = f"weights-{len(sent) + 1}.safetensors", plan.folder / model["weights"]
            digests.pop(Path(model["weights"]).as_posix(), None)
            model["weights"], sent[name], digests[name] = name, path, sha256_of(path)
    return Plan.model_validate(tables), digests, sent


def sent_files(request: RunRequest) -> list[str]:
    return [name for name in request.body.files if _SENT.fullmatch(name)]


def check_installed(request: RunRequest, home: Home) -> dict[str, Path]:
    """By name, the files that are not sent. No name in the plan can reach outside its folder."""
    files = request.body.files
    _check_names(request.agreement.plan, list(files))
    kept = {n: _installed(home, digest) for n, digest in files.items() if not _SENT.fullmatch(n)}
    if lacking := [
        f"{name} ({path.name[:16]})" for name, path in kept.items() if not path.exists()
    ]:
        raise NotInstalled(
            f"{home.identity.name} has not installed {listed(lacking)}. Code is never sent with a "
            "run: its operator reads the files, and runs `veilfed install`."
        )
    return kept


def lay_out(request: RunRequest, home: Home, folder: Path, fetch: Callable[[str], bytes]) -> None:
    """Put in `folder` just the files that the plan names."""
    installed = check_installed(request, home)
    folder.mkdir(parents=True, exist_ok=True)
    for name in (name for name in request.body.files if not (folder / name).exists()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(
            folder / name, installed[name].read_bytes() if name in installed else fetch(name)
        )
    if pinned_files(request.agreement_in(folder).plan) != request.body.files:
        raise VeilfedError("The files are not the ones that the analyst signed for.")


def _check_names(plan: Plan, files: list[str]) -> None:
    models, text = [plan.model, *plan.site_models.values()], plan.task.text_column
    # One of these that is no folder would be looked for on a model hub.
    folders = [model.pretrained for model in models if model.pretrained]
    folders += [text.tokenizer] if text and text.tokenizer else []
    paths = [*folders, *filter(None, [plan.aggregation.public_data, *(m.weights for m in models)])]
    for name in (name for name in (*paths, *files) if not _INSIDE.fullmatch(name)):
        raise VeilfedError(
            f"The plan names the path {name!r:.200}. A submitted run can name only plain files "
            "and folders below its plan."
        )
    for name in paths:
        if any(file.startswith(f"{name}/") for file in files) or (
            name in files and name not in folders
        ):
            continue
        raise VeilfedError(f"The plan names {name!r}, and the request has no digest of it.")
    if any(model.name == "module" for model in models):
        raise VeilfedError("A module from Python cannot be sent. Name a model.factory in the plan.")


def _installed(home: Home, digest: str) -> Path:
    return home.path / "installed" / digest
