"""Where a call from Python puts its results, so that it can be repeated and lose nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from veilfed.agreement.request import REQUEST_FILE
from veilfed.agreement.run_folder import RunFolder
from veilfed.errors import VeilfedError
from veilfed.plan.plan import Plan
from veilfed.reports.summary import EARLIER

log = logging.getLogger(__name__)

RUNS = Path("runs")
# Without a summary, only these are known not to be still at work, in another process.
_stopped_here: set[str] = set()


def new_folder(stem: str) -> Path:
    """Make the first of runs/STEM-1, runs/STEM-2 and so on that does not exist."""
    RUNS.mkdir(exist_ok=True)
    numbers = count(1)
    while True:
        path = RUNS / f"{stem}-{next(numbers)}"
        try:
            path.mkdir()
        except FileExistsError:
            continue
        return path


def move_aside(path: Path) -> None:
    """The name goes to the new run, since later code that reads it means the latest."""
    path = path.resolve()
    names = (path.with_name(f"{path.name}{EARLIER}{number}") for number in count(1))
    moved = path.rename(next(name for name in names if not name.exists()))
    log.warning("The earlier results in %s are now in %s.", path.name, moved)


def check_out(out: Path | str | None, plan: Plan) -> None:
    if out is not None and not _is_repeat(RunFolder(Path(out)), plan):
        RunFolder(Path(out)).check_unused()


@contextmanager
def folder_for(out: Path | str | None, plan: Plan) -> Iterator[RunFolder]:
    folder = RunFolder(new_folder(_kind(plan)) if out is None else Path(out))
    if _is_repeat(folder, plan):
        move_aside(folder.path)
        folder.path.resolve().mkdir()
    try:
        yield folder
    except BaseException:
        if folder.holds_run:
            _stopped_here.add(folder.read_agreement().digest)
        raise


def _kind(plan: Plan) -> str:
    if plan.study_table is None:
        return "simulation"
    return "study" if plan.study else "evaluation" if plan.evaluation else "statistics"


def _is_repeat(folder: RunFolder, plan: Plan) -> bool:
    """Whether the folder holds an earlier call's run of this kind, which the plan does not read."""
    try:
        earlier = folder.read_agreement()
    except VeilfedError:
        return False
    needed = Path.cwd(), plan.folder, plan.folder / (plan.model.weights or "")
    # A coordinator's own folder has a checkpoint, and a site's has no summary.
    fetched = (folder.path / REQUEST_FILE).exists() and not folder.checkpoint.exists()
    return (
        (earlier.simulated or fetched)
        and _kind(earlier.plan) == _kind(plan)
        and (folder.summary.exists() or earlier.digest in _stopped_here)
        and not any(path.resolve().is_relative_to(folder.path.resolve()) for path in needed)
    )
