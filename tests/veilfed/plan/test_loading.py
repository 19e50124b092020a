from pathlib import Path

import numpy as np
import pytest

from veilfed.errors import VeilfedError
from veilfed.plan.loading import MAX_PLAN_BYTES, load_plan, parse_overrides

TASK = "[task]\nclasses = [0, 1]\n"


def load(tmp_path, text, *settings):
    path = tmp_path / "plans" / "plan.toml"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_plan(path, parse_overrides(settings))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TASK + "[privacy]\nepsilom = 1", "unknown key 'privacy.epsilom'. Did you mean 'epsilon'"),
        (TASK + "[privcy]\nepsilon = 1", "Did you mean 'privacy'"),
        (TASK + "[Privacy]\nepsilon = 1", "Did you mean 'privacy'"),
        (TASK + "[training]\nepsilon = 1", "Did you mean 'privacy.epsilon'"),
        (TASK + "rounds = 3", "Did you mean 'rounds'"),
        (TASK + "label = 'y'\n[task.columns]\nage = { rnage = [0, 1] }", "Did you mean 'range'"),
        (
            TASK + "[privacy]\nepsilon = -1",
            "privacy.epsilon is -1, but it should be greater than 0",
        ),
        (TASK + "[privacy]\nepsilon = nan", "finite"),
        (TASK + "[privacy]\nepsilon = inf", "set privacy.enabled = false"),
        (TASK + "[privacy]\nunit = 'person'", "task.id"),
        (TASK + "[privacy]\ndelta = 1", "privacy.delta"),
        (TASK + "[model]\nhidden = 64", "model.hidden is 64, but it should be a list"),
        (TASK + "[model]\nfactory = 'models.py:build'", 'leave out ".py"'),
        (TASK + "[simulation]\ndata = 7", "simulation.data is 7, but it should be text"),
        ("privacy = 3\n" + TASK, "should be a table"),
        (TASK + "label = \u201cy\u201d\r\n", r"The line is 'label = \\u201cy\\u201d'"),
        (TASK + "[privacy]\nnoise = 'none'", "'local' or 'shared'"),
        ("folder = '/'\n" + TASK, "unknown key 'folder'"),
        ("version = 2\n" + TASK, "version"),
        ("rounds = 3", "'task' is missing"),
        ("rounds = ", "not valid TOML"),
        pytest.param("a = " + "[" * 10_000, "nests", id="nested"),
        pytest.param('a . \'b\'."c\\"".' * 20 + "a = 1", "nests", id="dotted"),
        pytest.param("#" * (MAX_PLAN_BYTES + 1), "over the limit", id="huge"),
        (TASK.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_plan_gets_one_message_with_the_cause(tmp_path, text, message):
    with pytest.raises(VeilfedError, match=message):
        load(tmp_path, text)


def test_a_plan_saved_by_notepad_reads_the_same(tmp_path):
    assert load(tmp_path, "\ufeff" + TASK.replace("\n", "\r\n")) == load(tmp_path, TASK)


def test_settings_take_toml_values_bare_words_and_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here.csv").touch()
    plan = load(
        tmp_path,
        TASK,
        "rounds=3",
        "privacy.enabled=false",
        "aggregation.protection=masks+he",
        "aggregation.options.mu=0.5",
        "simulation.data=here.csv",
        "simulation.test=beside/the plan.csv",
    )
    assert (plan.rounds, plan.privacy.enabled) == (3, False)
    assert (plan.aggregation.protection, plan.aggregation.options) == ("masks+he", {"mu": 0.5})
    assert plan.folder / plan.simulation.data == tmp_path / "here.csv"
    assert plan.folder / plan.simulation.test == tmp_path / "plans/beside/the plan.csv"


@pytest.mark.parametrize("setting", ["rounds", "=3", "task.classes.a=1"])
def test_a_malformed_setting_is_named(tmp_path, setting):
    with pytest.raises(VeilfedError, match=r"not of the form|is a value, not a table"):
        load(tmp_path, TASK, setting)


def test_settings_take_lists_without_quotes_and_the_home_folder(tmp_path):
    plan = load(tmp_path, TASK, "task.classes=[no, 2]", "simulation.data=[a.csv,~/b.csv]")
    assert plan.task.classes == ["no", 2]
    assert list(map(Path, plan.simulation.data)) == [Path("a.csv"), Path.home() / "b.csv"]


def test_a_section_given_as_a_setting_keeps_the_plans_other_keys(tmp_path):
    text = TASK + "[privacy]\nepsilon = 0.5\n[simulation.partition]\ncolumn = 'ward'"
    plan = load(tmp_path, text, "privacy={clip=2}")
    assert (plan.privacy.epsilon, plan.privacy.clip) == (0.5, 2)
    assert plan.simulation.partition.kind == "column"
    plan = load(tmp_path, text, "simulation.partition={kind='dirichlet'}")
    assert plan.simulation.partition.column is None


def test_a_setting_that_chooses_the_model_replaces_the_plans_choice(tmp_path):
    built_in = TASK + "[model]\nname = 'mlp'\nhidden = [8]\nfreeze = ['a']"
    model = load(tmp_path, built_in, "model.factory=mine:build").model
    assert (model.factory, model.name, model.freeze) == ("mine:build", None, ("a",))
    assert load(tmp_path, built_in, "model.name=cnn").model.hidden == (8,)
    assert load(tmp_path, TASK + "[model]\nfactory = 'a:b'", "model.name=mlp").model.factory is None
    with pytest.raises(VeilfedError, match="each choose a model"):
        load(tmp_path, TASK, "model.name=mlp", "model.factory=mine:build")


def test_a_plan_from_python_takes_paths_and_numpy_values():
    tables = {"task": {"classes": np.int64(2)}, "simulation": {"data": [Path("a"), Path("b")]}}
    plan = load_plan(tables, {"task.class_weights": np.array([0.5, 1])})
    assert (plan.task.classes, plan.task.class_weights) == ([0, 1], [0.5, 1])
    assert plan.simulation.data == ["a", "b"]
    assert "class_weights" not in tables["task"]
