import importlib
import os
import socket
from contextlib import closing
from functools import partial

import psutil
import pytest
import torch
from safetensors.numpy import load_file

import veilfed
from tests.support.federation import blobs, site_data, small_plan
from tests.support.sweeps import InlineWorkers, write_plan
from veilfed.errors import VeilfedError
from veilfed.simulation import cluster, worker_link
from veilfed.simulation.cluster import open_workers
from veilfed.simulation.workers import WorkerLost
from veilfed.sweeps import files

SWEEP = {"vary": {"aggregation.strategy": ["feddaaw", "fedavg"]}, "seeds": 2, "baselines": False}
UNRELIABLE = {"rounds": 4, "aggregation__strategy": "ditto", "simulation__dropouts": 0.1}


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    from distributed import LocalCluster

    # Dask serves HTTP even without a dashboard, by default on a fixed port.
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path_factory.mktemp("dask")),
        memory_limit=0,
    ) as running:
        yield running.scheduler_address


def simulated(out, **options):
    data = {"data": site_data(), "test": [blobs(50, seed) for seed in range(4)]}
    summary = veilfed.simulate(small_plan(**UNRELIABLE), out, seed=3, **data, **options)
    files = sorted(out.rglob("*.safetensors"))
    return summary, [
        array.tobytes() for path in files for _, array in sorted(load_file(path).items())
    ]


def test_sites_spread_over_a_cluster_give_the_same_run(tmp_path, scheduler):
    summary, models = simulated(tmp_path / "spread", scheduler=scheduler)
    assert (summary, models) == simulated(tmp_path / "here")
    assert summary["personal_tests"]
    assert veilfed.audit_folder(tmp_path / "spread").ok


def test_a_sweep_is_the_same_on_processes_and_a_cluster_though_each_loses_a_worker(
    tmp_path, scheduler, monkeypatch
):
    monkeypatch.setattr(files, "write_plots", lambda *_: None)
    plan, found = write_plan(tmp_path), []
    for name, where in (("local", {"jobs": 2}), ("cluster", {"scheduler": scheduler})):
        (tmp_path / "crash").touch()
        found.append(veilfed.sweep(plan, tmp_path / name, **SWEEP, **where))
        assert not (tmp_path / "crash").exists()
    module = importlib.import_module("veilfed.sweeps.sweep")
    monkeypatch.setattr(module, "open_workers", lambda *_: InlineWorkers())
    undisturbed = veilfed.sweep(plan, tmp_path / "undisturbed", **SWEEP)
    assert found == [undisturbed, undisturbed]
    assert undisturbed["failed"] == 0


def test_local_workers_give_the_same_run_with_a_cohort_larger_than_one_call(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_link, "SITES_A_CALL", 3)
    before = psutil.Process().children()
    assert simulated(tmp_path / "spread", jobs=1) == simulated(tmp_path / "here")
    left = set(psutil.Process().children()) - set(before)
    assert all("resource_tracker" in " ".join(child.cmdline()) for child in left)


@pytest.mark.parametrize("local", [True, False])
def test_a_task_that_always_ends_its_worker_fails_alone(scheduler, local):
    tasks = [partial(abs, -1), partial(int, "x"), *[partial(os._exit, 1)] * local, partial(abs, -2)]
    with closing(open_workers(*((1, None) if local else (None, scheduler)))) as workers:
        found = [result for _, result in sorted(workers.each(tasks), key=lambda done: done[0])]
        with pytest.raises(WorkerLost):
            workers.residents(1)[0](partial(eval, "__import__('os')._exit(1)"))
    assert (found[0], found[-1]) == (1, 2)
    assert "ValueError" in str(found[1]) and isinstance(found[2], WorkerLost) == local


def test_workers_build_their_own_model(tmp_path):
    with pytest.raises(VeilfedError, match=r"model\.factory"):
        simulated(tmp_path / "out", model=torch.nn.Linear(5, 2), jobs=2)
    assert not (tmp_path / "out").exists()


def test_a_scheduler_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(VeilfedError, match="No Dask scheduler can be reached"):
            open_workers(None, f"tcp://127.0.0.1:{ours.getsockname()[1]}")
