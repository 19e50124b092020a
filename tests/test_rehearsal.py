"""The operator's and the officer's pages, typed into one shell as they stand."""

import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import veilfed
from tests.test_docs import ENVIRONMENT, blocks, run

DONE = "=== done"
# What a reader sees from each site before going on.
AWAITED = {"veilfed site": "connected  coordinator", "veilfed submit": "a run waits for a person"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture
def shell(tmp_path):
    """Gives what a script printed. A command that fails ends the shell."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    exits = f"trap 'echo {DONE} with an error' EXIT\n"
    with subprocess.Popen(
        ["bash", "-e"], cwd=tmp_path, env=ENVIRONMENT, text=True, **pipes
    ) as bash:
        started = set()

        def type_in(script):
            print(f"{exits}{script}echo; echo {DONE}", file=bash.stdin, flush=True)
            printed = ""
            while DONE not in (line := bash.stdout.readline()):
                printed += line
            assert "error" not in line, script + printed
            started.update(psutil.Process(bash.pid).children())
            return printed

        try:
            yield type_in
        finally:
            for process in started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_federation_is_set_up_and_its_officer_approves_a_run(tmp_path, shell):
    printed, port, deadline = "", free_port(), time.monotonic() + 240
    for language, text in blocks("docs/setting-up.md") + blocks("docs/approving.md"):
        text = text.replace("8443", port).replace(
            "console --home", f"console --port {free_port()} --home"
        )
        for word, pattern in {"DIGEST": r"Digest: (.*)", "RUN": r"Submitted run (\w+)"}.items():
            if word in text:
                text = text.replace(word, re.findall(pattern, printed)[-1])
        if language == "toml":
            (tmp_path / "plan.toml").write_text(text)
        elif language == "python":
            printed += run([sys.executable, "-c", text], tmp_path)
        else:
            printed += shell(text)
        for command, event in AWAITED.items():
            while command in text and printed.count(event) < 3:
                assert time.monotonic() < deadline, printed
                printed += shell("sleep 0.2\n")
    assert printed.count("a run waits for a person") == 3
    effect = re.findall(r"arm\[T.treated\] +(\S+)", printed)[0]
    assert -0.85 < float(effect) < -0.15
    assert veilfed.audit_folder(tmp_path / "model").ok
    assert "Predict mortality" in (tmp_path / "north/report.html").read_text("utf-8")
