import sys

import pytest

from veilfed.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line here, and gives its exit code, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["veilfed", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
