"""The manual's page on biostatistics runs as it stands."""

import shlex
from pathlib import Path

from tests.test_docs import blocks


def test_its_python_its_plan_and_its_commands(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    shown = dict(blocks("docs/biostatistics.md"))
    exec(shown["python"], {})
    assert "Verified" in capsys.readouterr().out
    Path("plan.toml").write_text(shown["toml"])
    for line in shown["sh"].splitlines():
        code, out, _ = command(*shlex.split(line)[1:])
        assert code == 0 and "Log-rank test" in out
    assert {"hazards.tex", "curves.pdf", "curves.csv", "curves.svg"} < {
        p.name for p in tmp_path.iterdir()
    }
