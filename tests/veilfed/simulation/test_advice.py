import numpy as np
import pytest

import veilfed
from tests.support.federation import blobs, small_plan

X, Y = blobs(800)


def test_a_sound_run_gets_no_warning_and_takes_a_numpy_seed(tmp_path, caplog):
    summary = veilfed.simulate(small_plan(), tmp_path, data=(X, Y), seed=np.int64(1))
    assert summary["seed"] == 1
    assert not caplog.text


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"privacy__delta": 0.01}, "Choose a smaller delta"),
        ({"simulation__sites": 2}, "each can work out the other's"),
        ({"simulation__partition__alpha": 0.1}, "alpha has no effect"),
        ({"aggregation__keep": 0.5}, "keep has no effect"),
    ],
)
def test_a_doubtful_plan_runs_with_a_warning(tmp_path, caplog, settings, warning):
    summary = veilfed.simulate(small_plan(**settings), tmp_path, data=(X, Y), seed=1)
    assert summary["status"] == "finished"
    assert warning in caplog.text


def test_testing_on_the_training_file_is_named(tmp_path, caplog):
    np.savez(path := tmp_path / "data.npz", x=X, y=Y)
    plan = small_plan(simulation__data=path, simulation__test=path)
    veilfed.simulate(plan, tmp_path / "run", seed=1)
    assert "simulation.test is the training data" in caplog.text


@pytest.mark.parametrize(
    "task", [{"classes": 2}, {"kind": "regression", "range": [0, 1]}], ids=["classes", "number"]
)
def test_a_model_that_learnt_nothing_is_named(tmp_path, caplog, task):
    veilfed.simulate({"rounds": 2, "task": task}, tmp_path, data=(X * 0, Y), seed=1)
    assert "no better than guessing" in caplog.text


def test_images_with_their_channels_last_are_named(tmp_path, caplog):
    images = np.zeros((50, 12, 12, 3), np.uint8)
    veilfed.simulate({"rounds": 1, "task": {"classes": 2}}, tmp_path, data=(images, Y[:50]), seed=1)
    assert "channels last" in caplog.text
