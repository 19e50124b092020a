"""Run a plan over combinations of its keys and over seeds, and compare the results."""

import hashlib
import logging
import math
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

from loky.backend.reduction import dumps

from veilfed.agreement.pinned_files import pinned_files
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.home import running_in
from veilfed.display import progress_line
from veilfed.errors import VeilfedError
from veilfed.plan.loading import MODEL_SOURCES, PlanSource, load_plan, plain
from veilfed.plan.model import for_module
from veilfed.plan.plan import Plan
from veilfed.plan.quorum import quorum_for
from veilfed.plan.task import is_error
from veilfed.simulation import advice
from veilfed.simulation.cluster import open_workers
from veilfed.simulation.folders import new_folder
from veilfed.simulation.workers import ThisProcess, Workers
from veilfed.sweeps import files
from veilfed.sweeps.grid import (
    Choices,
    Row,
    Run,
    Settings,
    combinations,
    describe,
    plan_json,
    runs_of,
    table_rows,
)
from veilfed.sweeps.one_run import Given
from veilfed.sweeps.plots import SweepResults
from veilfed.sweeps.results import choose_metric, mean_figures, summarise
from veilfed.sweeps.store import OnRun, SweepStore, check_usable
from veilfed.workloads.training.terms import strategy_class

log = logging.getLogger(__name__)

MAX_SIMULATIONS = 100_000

Trial = dict[str, Any]
"""What is known of one row under one seed."""


def sweep(
    plan: PlanSource,
    out: Path | str | None = None,
    *,
    vary: Choices | None = None,
    tune: Choices | None = None,
    seeds: int = 3,
    overrides: Mapping[str, Any] | None = None,
    baselines: bool = True,
    metric: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    tensorboard: bool = False,
    on_run: OnRun = lambda settled, total: None,
    data: Any = None,
    test: Any = None,
    model: Any = None,
    loss: Any = None,
    progress: bool | None = None,
) -> SweepResults:
    """Return the results, which `out` also holds with a table, plots and every run's folder.

    Each combination of `vary` is a row, run with seeds 0 to `seeds` - 1. Each row takes the
    combination of `tune` that does best on validation records. Runs that `out` already holds are
    not done again. `data`, `test`, `model`, `loss` and `progress` are as in `simulate`. With any of
    the first four, the runs stay in this process unless `jobs` or a `scheduler` is given.
    """
    base, vary, tune = load_plan(plan, overrides), plain(vary or {}), plain(tune or {})
    given = Given(data, test, model, loss)
    if out is not None:
        check_usable(Path(out))
    if model is not None:
        _check_keeps_model([*vary, *tune])
        base = base.model_copy(update={"model": for_module(base.model)})
    rows, candidates = table_rows(base, vary, baselines), combinations(tune)
    _check_request(base, vary, tune, seeds, len(rows) * len(candidates))
    metric = choose_metric(base.task, metric)
    if tensorboard:
        files.require_tensorboard()
    inputs, sites = _inspect(base, rows, candidates, given)
    with closing(_workers_for(given, jobs, scheduler)) as workers:
        store = SweepStore(new_folder("sweep") if out is None else Path(out), base.folder, given)
        show = progress_line(progress)

        def note(settled: int, total: int) -> None:
            show(f"Run {settled}/{total}")
            on_run(settled, total)

        store.open_for(inputs)
        with running_in(RunFolder(store.path)):
            trials = _Trials(store, workers, rows, sites, range(seeds), note)
            results = summarise(rows, trials.test(trials.choose(candidates, metric)), metric)
            files.write_results(store.path, results, tensorboard)
    return SweepResults(results, store.path)


def _check_keeps_model(keys: list[str]) -> None:
    choosing = {f"model.{key}" for keys in MODEL_SOURCES.values() for key in keys}
    for key in keys:
        if key == "model" or ".".join(key.split(".")[:2]) in choosing:
            raise VeilfedError(f"{key} would have no effect, as a model is given. Remove one.")


def _workers_for(given: Given, jobs: int | None, scheduler: str | None) -> Workers | ThisProcess:
    if given and jobs in (None, 1) and scheduler is None:
        return ThisProcess()
    if given.has_code:
        raise VeilfedError(
            "Workers build their own model and loss. Name them in the plan, with model.factory "
            "and model.loss, or leave out jobs and scheduler."
        )
    try:
        dumps(given)
    except Exception as error:  # a user's Dataset can hold anything
        raise VeilfedError(
            f"The data cannot be sent to workers: {error}. Leave out jobs and scheduler."
        ) from None
    return open_workers(jobs, scheduler)


def _check_request(plan: Plan, vary: Choices, tune: Choices, seeds: int, settings: int) -> None:
    if plan.study_table:
        raise VeilfedError("A sweep compares trained models. Remove the plan's study.")
    if not 1 <= seeds <= MAX_SIMULATIONS // settings:
        raise VeilfedError(
            f"{seeds:,} seeds for {settings:,} settings: a sweep takes at least one seed, and at "
            f"most {MAX_SIMULATIONS:,} runs."
        )
    for key in tune:
        if key in vary:
            raise VeilfedError(f"{key} is both varied and tuned. Choose one.")
        if key.partition(".")[0] == "simulation":
            raise VeilfedError(f"{key} decides the data, so it can be varied but not tuned.")


def _inspect(
    base: Plan, rows: list[Row], candidates: list[Settings], given: Given
) -> tuple[dict[str, str], list[int]]:
    """Find bad input before any run. Returns digests of the inputs, and each row's site count."""
    inputs = {"plan": _digest(plan_json(base))}
    names: dict[str, list[str]] = {}
    counts, idle = [], []
    for row in rows:
        split = _digest(row.plan.model_dump_json(include={"task", "simulation"}))
        if split not in names:
            data = given.split(row.plan, 0)
            names[split] = list(data.sites)
            parts = [*data.sites.values(), data.test]
            inputs[f"data:{split}"] = _digest("".join(part.digest() for part in parts))
        counts.append(len(names[split]))
        for plan in [] if row.baseline else (load_plan(row.plan, tuned) for tuned in candidates):
            quorum_for(plan, names[split])
            strategy_class(plan)
            idle.append(set(advice.idle_keys(plan)))
            inputs |= {f"file {name}": digest for name, digest in pinned_files(plan).items()}
    # Varying a key that no run uses would give rows that differ only in name.
    for warning in sorted(set.intersection(*idle)):
        log.warning("%s", warning)
    return inputs, counts


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class _Trials:
    """Both stages of a sweep. Lists go by row, then by seed."""

    def __init__(
        self,
        store: SweepStore,
        workers: Workers | ThisProcess,
        rows: list[Row],
        sites: list[int],
        seeds: range,
        on_run: OnRun,
    ) -> None:
        self._store, self._workers, self._on_run = store, workers, on_run
        self._rows, self._seeds = list(zip(rows, sites, strict=True)), seeds

    def choose(self, candidates: list[Settings], metric: str) -> list[list[Trial]]:
        """The best candidate, and what each scored on validation records. No test is scored."""
        if len(candidates) == 1:
            return [[{"tuned": candidates[0], "validation": {}}] * len(self._seeds)] * len(
                self._rows
            )
        runs = [
            [
                [runs_of(row, tuned, seed, sites, validate=True) for tuned in candidates]
                for seed in self._seeds
            ]
            for row, sites in self._rows
        ]
        self._complete([group for of_row in runs for of_seed in of_row for group in of_seed])
        names, chosen = list(map(describe, candidates)), []
        for (row, _), of_row in zip(self._rows, runs, strict=True):
            scores = [
                [self._figures(group).get("metrics", {}).get(metric) for group in of_seed]
                for of_seed in of_row
            ]
            # Without a test file, one seed's test records are among another's validation records,
            # so each seed chooses by itself.
            together = row.plan.simulation.test is not None or self._store.given.test is not None
            chosen.append(
                [
                    {
                        "tuned": candidates[_best(scores if together else [own], metric)],
                        "validation": dict(zip(names, own, strict=True)),
                    }
                    for own in scores
                ]
            )
        return chosen

    def test(self, chosen: list[list[Trial]]) -> list[list[Trial]]:
        runs = [
            [runs_of(row, choices[seed]["tuned"], seed, sites) for seed in self._seeds]
            for (row, sites), choices in zip(self._rows, chosen, strict=True)
        ]
        self._complete([group for of_row in runs for group in of_row])
        return [
            [{"seed": seed, **choices[seed], **self._figures(of_row[seed])} for seed in self._seeds]
            for of_row, choices in zip(runs, chosen, strict=True)
        ]

    def _complete(self, groups: list[list[Run]]) -> None:
        self._store.complete(
            (run for group in groups for run in group), self._workers, self._on_run
        )

    def _figures(self, group: list[Run]) -> dict[str, Any]:
        if errors := [
            self._store.errors[run.key] for run in group if run.key in self._store.errors
        ]:
            return {"error": errors[0]}
        each = [self._store.figures(run) or {} for run in group]
        return mean_figures(each) | {
            "folders": [f"runs/{self._store.name_of(run)}" for run in group]
        }


def _best(scores: list[list[float | None]], metric: str) -> int:
    """The candidate with the best mean over these seeds. One whose run failed comes last."""
    sign = -1 if is_error(metric) else 1
    merits = [
        fmean(-math.inf if score is None else sign * score for score in by_seed)
        for by_seed in zip(*scores, strict=True)
    ]
    return merits.index(max(merits))
