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
        (TASK + "[privacy]\ndelta = 1", "privacy.delta"),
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
