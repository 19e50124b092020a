import io
import json

import pytest
import tomli_w

from tests.support.deployment import plan_with
from tests.support.network import free_address
from tests.support.patients import patients

APPROVE = ("approve", "plan.toml", "roster.json", "--purpose", "A [bold]study")
ROSTER = ("roster", "plan.toml", "--coordinator", "hub/card.json")
SITE = ("site", "plan.toml", "roster.json", "--data", "records.csv")
COORDINATOR = ("coordinator", "plan.toml", "roster.json", "--out", "run", "--home", "hub")


@pytest.fixture
def digest(command, tmp_path, monkeypatch):
    """Keys for a coordinator and two sites, and their roster. Commands act as site a."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VEILFED_HOME", "a")
    (tmp_path / "plan.toml").write_text(tomli_w.dumps(plan_with()))
    patients(100).to_csv("records.csv", index=False)
    assert command("keygen", "hub", "--coordinator", "--home", "hub")[0] == 0
    for site in "ab":
        assert command("keygen", site, "--budget", 10, "--home", site)[0] == 0
    return command(*ROSTER, "a/card.json=100", "b/card.json=100")[1].split("Digest: ")[1].strip()


@pytest.mark.parametrize(("answer", "code", "left"), [("y", 0, 7), ("n", 1, 10)])
def test_approve_explains_and_asks(command, digest, monkeypatch, answer, code, left):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer + "\n"))
    result, shown, _ = command(*APPROVE)
    assert result == code
    for words in (
        digest,
        "What leaves a site",
        "Who is trusted",
        "Left before this run: epsilon 10",
    ):
        assert words in shown
    assert json.loads(command("status", "--json")[1])["left"]["epsilon"] == left


def test_a_site_is_looked_after_from_the_command_line(command, digest):
    assert command(*APPROVE, "--digest", digest)[0] == 0
    changed = command("account", "--budget", 4, "--policy", "min_sites=2", "--reason", "Review")[1]
    assert "Left: epsilon 1," in changed
    assert "min_sites 2" in changed
    assert "costs nothing" in command("withdraw", digest, "--reason", "Changed our mind")[1]
    assert command("keygen", "--renew")[0] == 0
    assert ": withdrawn" in command("status")[1]
    recovered = command("recover", "c", "--old-budget", 4, "--budget", 6, "--home", "c")[1]
    assert "Left: epsilon 2," in recovered


def test_a_check_passes_what_it_can_and_names_the_first_fault(command, digest):
    command(*APPROVE, "--digest", digest)
    code, shown, error = command(*SITE, "--connect", free_address(), "--check")
    assert (code, shown.count("ok ")) == (1, 4)
    assert "Nothing answers" in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("keygen", "c", "--home", "c"), "Use one of"),
        (("keygen", "../c", "--budget", 1, "--home", "c"), "cannot name a party"),
        (("keygen", "c", "--budget", "nan", "--home", "c"), "finite"),
        (("keygen", "c", "--budget", 1, "--delta", 1, "--home", "c"), "below 1"),
        ((*ROSTER, "a/card.json=1", "b/card.json=1"), "already exists"),
        ((*ROSTER, "a/card.json", "--out", "new"), "CARD=SIZE"),
        ((*ROSTER, "a/card.json=100", "--out", "new"), "Too few sites"),
        ((*ROSTER, "a/identity.key=100", "--out", "new"), "PRIVATE keys"),
        (
            ("approve", "roster.json", "plan.toml", "--purpose", "x"),
            "roster.json is not valid TOML",
        ),
        ((*APPROVE, "--home", "hub"), "the coordinator's"),
        ((*APPROVE, "--by", "two\nlines"), "one line"),
        ((*SITE, "--connect", "nowhere"), "HOST:PORT"),
        ((*SITE, "--connect", "127.0.0.1:1", "--wait", "nan"), "--wait is nan"),
        ((*COORDINATOR[:-1], "a", "--listen", "127.0.0.1:0"), "not those of the roster's"),
        ((*COORDINATOR, "--listen", "127.0.0.1:0", "--end-now"), "no run to end"),
        ((*COORDINATOR, "--listen", "127.0.0.1:0", "--test", "absent.csv"), "absent.csv"),
        (("status", "absent"), "neither keys nor a run"),
        (("withdraw", "abcdefabcdef", "--reason", "x"), "does not name an open run"),
        (("account", "--reason", "x"), "Give --budget"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(command, digest, tmp_path, arguments, cause):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = files()
    code, _, error = command(*arguments)
    assert (code, error.count("\n")) == (1, 1)
    assert cause in error
    assert files() == before
