"""A sweep's folder, and doing the runs that it lacks."""

import io
import logging
import shutil
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from pathlib import Path
from typing import Any

from veilfed import SOFTWARE
from veilfed.agreement.files import read_json, write_json
from veilfed.agreement.run_folder import RunFolder
from veilfed.errors import VeilfedError
from veilfed.simulation.workers import (
    MAX_WORKERS,
    Message,
    WorkerLost,
    Workers,
    ask,
    wait_for_workers,
)
from veilfed.sweeps.grid import Run

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# A run that takes its worker down this often is the cause, and counts as failed.
MAX_LOSSES = 3
_LOOK_FOR_WORKERS_SECONDS = 2

OnRun = Callable[[int, int], None]
"""Told how many of a stage's runs are settled, and how many there are."""


class SweepStore:
    """A run is done once its figures are written, which is after its run folder is whole."""

    def __init__(self, path: Path, plan_folder: Path) -> None:
        self.path, self._plan_folder = path, plan_folder
        self.errors: dict[str, str] = {}
        """Why runs failed. It is not stored, so the next sweep tries them again."""

    def check_usable(self) -> None:
        if not (self.path / "sweep.json").is_file():
            RunFolder(self.path).check_unused()

    def open_for(self, inputs: dict[str, str]) -> None:
        """`inputs` are digests of what the runs depend on. None may differ from an earlier one."""
        marker = self.path / "sweep.json"
        known = read_json(marker, FORMAT_VERSION).get("inputs", {}) if marker.is_file() else {}
        if known.get("software", SOFTWARE) != SOFTWARE:
            log.warning("The runs in %s are from %s, and are kept.", self.path, known["software"])
        if changed := [
            name for name, digest in inputs.items() if known.get(name, digest) != digest
        ]:
            raise VeilfedError(
                f"The output folder {self.path} is already in use by a sweep whose "
                f"{changed[0].partition(':')[0]} differed. Choose a new folder."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(
            marker, {"version": FORMAT_VERSION, "inputs": {"software": SOFTWARE} | known | inputs}
        )
        (self.path / "runs").mkdir(exist_ok=True)

    def figures(self, run: Run) -> dict[str, Any] | None:
        path = self._figures_file(run)
        return read_json(path, FORMAT_VERSION) if path.is_file() else None

    def complete(self, runs: Iterable[Run], workers: Workers, on_run: OnRun) -> None:
        wanted = {run.key: run for run in runs}
        waiting = deque(run for run in wanted.values() if not self._figures_file(run).is_file())
        running: dict[Future[Message], tuple[str, Run]] = {}
        losses: Counter[str] = Counter()
        # Not a `with` block: after Ctrl-C that would wait for the runs under way.
        threads = ThreadPoolExecutor(MAX_WORKERS)
        try:
            while waiting or running:
                busy = {worker for worker, _ in running.values()}
                present = workers.present() if running else wait_for_workers(workers)
                for worker in [name for name in present if name not in busy][: len(waiting)]:
                    run = waiting.popleft()
                    fields = asdict(run) | {"folder": str(self._plan_folder.absolute())}
                    running[threads.submit(ask, workers, worker, "run", fields)] = worker, run
                for future in wait(running, _LOOK_FOR_WORKERS_SECONDS, FIRST_COMPLETED).done:
                    _, run = running.pop(future)
                    error = future.exception()
                    losses[run.key] += isinstance(error, WorkerLost)
                    if isinstance(error, WorkerLost) and losses[run.key] < MAX_LOSSES:
                        waiting.append(run)
                        continue
                    if isinstance(error, VeilfedError):
                        self.errors[run.key] = str(error)
                    else:
                        self._keep(run, future.result())
                    on_run(len(wanted) - len(waiting) - len(running), len(wanted))
        finally:
            threads.shutdown(wait=False)

    def _keep(self, run: Run, answer: Message) -> None:
        folder = self.path / "runs" / run.key
        # Left by a sweep that was stopped at this very point.
        shutil.rmtree(folder, ignore_errors=True)
        with zipfile.ZipFile(io.BytesIO(answer.parts[0])) as archive:
            archive.extractall(folder)
        write_json(self._figures_file(run), {"version": FORMAT_VERSION, **answer.fields["figures"]})

    def _figures_file(self, run: Run) -> Path:
        return self.path / "runs" / f"{run.key}.json"
