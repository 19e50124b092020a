"""Time and peak memory of every command and its Python call, on a usual input and a tenfold one.

python benchmarks/commands.py [--only simulate audit ...]

The usual input is a made-up table of 20,000 rows and 20 columns, an MLP of 1,500 parameters,
4 sites and 40 rounds. A command is timed from start to exit. A Python call is timed in a fresh
process, once its function is imported. Needs os.wait4, which Windows lacks.
"""

import argparse
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tomli_w

VEILFED = (sys.executable, "-m", "veilfed")
COLUMNS = [f"c{number}" for number in range(20)]
USUAL = {"rows": 20_000, "parameters": 64, "sites": 4, "rounds": 40}
TIMED_CALL = """
import time, veilfed
function = veilfed.{name}
start = time.perf_counter()
function({arguments})
print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class Case:
    """OUT stands for a path that is new for each process."""

    command: str
    call: str
    grows: tuple[str, ...] = ()


SIMULATE = Case(
    "simulate plan.toml --out OUT --seed 1", "simulate('plan.toml', 'OUT', seed=1)", tuple(USUAL)
)
APPROVE = Case(
    "approve plan.toml roster.json --purpose trial --digest DIGEST --home s0",
    "approve('plan.toml', 'roster.json', purpose='trial', digest='DIGEST', home='s1')",
    ("sites",),
)
CASES = [
    Case("init --from table.csv --label y", "draft_plan('table.csv', 'y')", ("rows",)),
    Case("budget plan.toml", "budget('plan.toml')", ("sites", "rounds")),
    SIMULATE,
    Case(
        "sweep plan.toml --out OUT --vary privacy.epsilon=1,3 --seeds 1 --no-baselines",
        "sweep('plan.toml', 'OUT', vary={'privacy.epsilon': [1, 3]}, seeds=1, baselines=False)",
        ("rows",),
    ),
    Case("predict run table.csv", "predict('run', 'table.csv')", ("rows",)),
    Case("stats plan.toml --out OUT", "statistics('plan.toml', 'OUT')", ("rows",)),
    Case(
        "evaluate plan.toml --model run --out OUT",
        "evaluate('plan.toml', 'OUT', model='run')",
        ("rows",),
    ),
    Case("audit run", "audit_folder('run')", ("sites", "rounds")),
    Case("report run", "write_report('run')", ("sites", "rounds")),
    Case("attack plan.toml --seed 1", "attack('plan.toml', seed=1)", ("rows",)),
    Case("demo --out OUT", "run_demo('OUT')"),
    Case("keygen a --budget 9 --home OUT", "keygen('a', budget=9, home='OUT')"),
    Case(
        "recover a --old-budget 3 --budget 9 --home OUT",
        "recover('a', old_budget=3, budget=9, home='OUT')",
    ),
    Case(
        "roster plan.toml --coordinator hub/card.json --out OUT CARDS",
        "make_roster('plan.toml', coordinator='hub/card.json', sites=SIZES, out='OUT')",
        ("sites",),
    ),
    APPROVE,
    Case("status s0", "status('s1')"),
    Case(
        "account --budget 12 --reason trial --home s0",
        "change_account(budget=12, reason='trial', home='s1')",
    ),
    Case(
        "withdraw DIGEST --reason trial --home s0", "withdraw('DIGEST', reason='trial', home='s1')"
    ),
]
SET_UP = """
import veilfed
veilfed.keygen('hub', budget=None, home='hub')
for card in {sizes}:
    name = card.partition('/')[0]
    veilfed.keygen(name, budget=9, home=name)
hub = 'hub/card.json'
print(veilfed.make_roster('plan.toml', coordinator=hub, sites={sizes}, out='roster.json'))
"""


class Inputs:
    """A folder with a table, a plan and, once asked for, a finished run and a roster."""

    def __init__(self, folder: Path, grown: str | None) -> None:
        size = USUAL | ({grown: 10 * USUAL[grown]} if grown else {})
        self.folder, self._outs, self._digest = folder, 0, ""
        self.sizes = {f"s{at}/card.json": size["rows"] for at in range(size["sites"])}
        folder.mkdir()
        rng = random.Random(1)
        with (folder / "table.csv").open("w") as table:
            table.write(",".join([*COLUMNS, "y"]) + "\n")
            for _ in range(size["rows"]):
                row = [rng.gauss(0, 1) for _ in COLUMNS]
                table.write(",".join(f"{value:.4f}" for value in row) + f",{int(sum(row) > 0)}\n")
        plan = {
            "rounds": size["rounds"],
            "task": {
                "label": "y",
                "classes": 2,
                "columns": {c: {"range": [-6, 6]} for c in COLUMNS},
            },
            "model": {"name": "mlp", "hidden": [size["parameters"]]},
            "simulation": {"data": "table.csv", "sites": size["sites"]},
        }
        (folder / "plan.toml").write_text(tomli_w.dumps(plan))

    def start(self, *command: str) -> "subprocess.Popen[bytes]":
        self._outs += 1
        command = tuple(part.replace("OUT", f"out{self._outs}") for part in command)
        with (
            (self.folder / "printed").open("wb") as out,
            (self.folder / "errors").open("ab") as err,
        ):
            return subprocess.Popen(command, cwd=self.folder, stdout=out, stderr=err)

    def finish(self, process: "subprocess.Popen[bytes]") -> float:
        """The peak resident memory of its largest process, in MiB."""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{process.args} failed:\n{(self.folder / 'errors').read_text()[-2000:]}")
        return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)

    def python(self, code: str) -> tuple[str, float]:
        memory = self.finish(self.start(sys.executable, "-c", code))
        return (self.folder / "printed").read_text().splitlines()[-1], memory

    def filled(self, text: str) -> str:
        if "run" in text.replace("'", " ").split() and not (self.folder / "run").exists():
            self.finish(self.start(*VEILFED, *SIMULATE.command.replace("OUT", "run").split()))
        if not self._digest and any(word in text for word in ("roster", "s0", "s1")):
            self._digest = self.python(SET_UP.format(sizes=self.sizes))[0]
        cards = " ".join(f"{card}={size}" for card, size in self.sizes.items())
        text = text.replace("CARDS", cards).replace("SIZES", repr(self.sizes))
        return text.replace("DIGEST", self._digest)

    def by_command(self, command: str) -> str:
        arguments, start = self.filled(command).split(), time.perf_counter()
        memory = self.finish(self.start(*VEILFED, *arguments))
        return f"{time.perf_counter() - start:.2f} | {memory:.0f}"

    def by_call(self, call: str) -> str:
        seconds, memory = self.python(_timed_call(self.filled(call)))
        return f"{float(seconds):.2f} | {memory:.0f}"

    def deployed(self, in_python: bool) -> str:
        """A coordinator and its sites, all on this machine's cores, over TLS on loopback."""
        homes = [card.partition("/")[0] for card in self.sizes]
        for home in homes:
            self.by_command(APPROVE.command.replace("s0", home))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        parties = [("coordinator", {"out": "run", "listen": address, "home": "hub"})]
        parties += [("site", {"data": "table.csv", "connect": address, "home": h}) for h in homes]
        start, processes = time.perf_counter(), []
        try:
            for role, options in parties:
                call = _timed_call(f"run_{role}('plan.toml', 'roster.json', **{options})")
                flags = [f"--{key}={value}" for key, value in options.items()]
                command = (*VEILFED, role, "plan.toml", "roster.json", *flags)
                processes.append(
                    self.start(*((sys.executable, "-c", call) if in_python else command))
                )
            memory = max(map(self.finish, processes))
        finally:
            for process in processes:
                process.kill()
        return f"{time.perf_counter() - start:.2f} | {memory:.0f}"


def _timed_call(call: str) -> str:
    name, _, arguments = call.removesuffix(")").partition("(")
    return TIMED_CALL.format(name=name, arguments=arguments)


def rows(scratch: Path, only: list[str]) -> Iterator[tuple[str, str | None, str, str]]:
    inputs = {grown: Inputs(scratch / str(grown), grown) for grown in (None, *USUAL)}
    for case in CASES:
        name = case.command.split()[0]
        for grown in (None, *case.grows) if name in (only or [name]) else ():
            yield (
                name,
                grown,
                inputs[grown].by_command(case.command),
                inputs[grown].by_call(case.call),
            )
    for grown in (None, "rounds") if "site" in (only or ["site"]) else ():
        command, call = (
            Inputs(scratch / f"{grown}{kind}", grown).deployed(kind) for kind in (False, True)
        )
        yield "coordinator` and 4 of `site", grown, command, call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="COMMAND")
    only = parser.parse_args().only
    print("| Command | Tenfold | Command, s | MiB | Python call, s | MiB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, grown, command, call in rows(Path(scratch), only):
            print(f"| `{name}` | {grown or ''} | {command} | {call} |", flush=True)


if __name__ == "__main__":
    main()
