"""A sweep's folder, and doing the runs that it lacks."""

import io
import logging
import secrets
import shutil
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from veilfed import SOFTWARE
from veilfed.agreement.files import read_json, write_json
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.home import is_running
from veilfed.errors import VeilfedError
from veilfed.simulation.folders import move_aside
from veilfed.simulation.workers import ThisProcess, Workers
from veilfed.sweeps.grid import Run
from veilfed.sweeps.one_run import Given, do_run

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

OnRun = Callable[[int, int], None]
"""Told how many of a stage's runs are settled, and how many there are."""


def check_usable(path: Path) -> None:
    if not (path / "sweep.json").is_file():
        RunFolder(path).check_unused()


class SweepStore:
    """A run is done once its figures are written, which is after its run folder is whole."""

    def __init__(self, path: Path, plan_folder: Path, given: Given) -> None:
        self.path, self._plan_folder, self.given = path, plan_folder, given
        self._begun_by = SOFTWARE
        self.errors: dict[str, str] = {}
        """Why runs failed. It is not stored, so the next sweep tries them again."""

    def open_for(self, inputs: dict[str, str]) -> None:
        """`inputs` are digests of what the runs depend on. None may differ from an earlier one.

        A notebook's objects differ each time that their cell is run, and code cannot be compared
        at all. So with those, an earlier sweep makes way and is not refused.
        """
        marker = self.path / "sweep.json"
        stored = read_json(marker, FORMAT_VERSION) if marker.is_file() else {}
        known = stored.get("inputs", {})
        changed = [name for name, digest in inputs.items() if known.get(name, digest) != digest]
        changed += ["model or loss"] * bool(known and (self.given.has_code or "objects" in known))
        inputs = inputs | ({"objects": "model or loss"} if self.given.has_code else {})
        if changed and self.given and not is_running(RunFolder(self.path)):
            move_aside(self.path)
            self.path.resolve().mkdir()
            stored, known, changed = {}, {}, []
        self._begun_by = known.get("software", SOFTWARE)
        if self._begun_by != SOFTWARE:
            log.warning("The runs in %s are from %s, and are kept.", self.path, self._begun_by)
        if changed:
            raise VeilfedError(
                f"The output folder {self.path} is already in use by a sweep whose "
                f"{changed[0].partition(':')[0]} differed. Choose a new folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        fields = {"version": FORMAT_VERSION, "id": stored.get("id") or secrets.token_hex(8)}
        write_json(marker, fields | {"inputs": {"software": SOFTWARE} | known | inputs})
        (self.path / "runs").mkdir(exist_ok=True)

    def name_of(self, run: Run) -> str:
        """Of the run's folder and its figures."""
        if self._begun_by == "veilfed 0.1.0":
            earlier = run.first_release_key
            return earlier if (self.path / "runs" / f"{earlier}.json").is_file() else run.key
        return run.key

    def figures(self, run: Run) -> dict[str, Any] | None:
        path = self._figures_file(run)
        return read_json(path, FORMAT_VERSION) if path.is_file() else None

    def complete(self, runs: Iterable[Run], workers: Workers | ThisProcess, on_run: OnRun) -> None:
        wanted = {run.key: run for run in runs}
        waiting = [run for run in wanted.values() if not self._figures_file(run).is_file()]
        tasks = [partial(do_run, run, self._plan_folder.absolute(), self.given) for run in waiting]
        for done, (place, result) in enumerate(workers.each(tasks), 1):
            if isinstance(result, VeilfedError):
                self.errors[waiting[place].key] = str(result)
            else:
                self._keep(waiting[place], *result)
            on_run(len(wanted) - len(waiting) + done, len(wanted))

    def _keep(self, run: Run, figures: dict[str, Any], packed: bytes) -> None:
        folder = self.path / "runs" / run.key
        # Left by a sweep that was stopped at this very point.
        shutil.rmtree(folder, ignore_errors=True)
        with zipfile.ZipFile(io.BytesIO(packed)) as archive:
            archive.extractall(folder)
        write_json(self._figures_file(run), {"version": FORMAT_VERSION, **figures})

    def _figures_file(self, run: Run) -> Path:
        return self.path / "runs" / f"{self.name_of(run)}.json"
