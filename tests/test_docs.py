"""The manual's commands and snippets are run as they stand, and its links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from pydantic import BaseModel

import veilfed
from tests.support.federation import blobs

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
PACKAGES = {"veilfed", "dp", "feddaaw", "protocol", "secure_agg"}
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def run(command, folder, **variables):
    done = subprocess.run(
        command,
        shell=isinstance(command, str),
        cwd=folder,
        env=ENVIRONMENT | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, (
        f"{command}\n{done.stdout}\n{done.stderr}"
    )
    return done.stdout


def install(line, folder):
    """Into a folder of its own, with the dependencies that are here already."""
    source, target = folder / "clone", folder / "installed"
    skipped = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "data", "runs")
    shutil.copytree(
        ROOT, source, ignore=lambda at, names: skipped(at, names) if at == str(ROOT) else ()
    )
    run(f'{line} --quiet --no-deps --no-build-isolation --target "{target}"', source)
    installed = {path.name for path in target.iterdir() if not path.name.endswith("-info")}
    assert installed - {"bin", "Scripts"} == PACKAGES
    return {"PYTHONPATH": str(target)}


def follow(page, folder):
    """Later steps use what an earlier one installed, so a file left out of the wheel shows."""
    variables, printed = {}, ""
    for language, text in blocks(page):
        if language == "python":
            printed += run([sys.executable, "-c", text], folder, **variables)
        for line in text.splitlines() if language == "sh" else ():
            line = line.partition("  #")[0].strip()
            if line.startswith("pip install"):
                variables = install(line, folder)
            elif line.startswith("make"):
                # The set-up is done, and `make test` is what runs this very test.
                made = [f"--assume-old={sys.prefix}/.installed{end}" for end in ("", "-dev")]
                rehearse = ["--dry-run"] if line == "make test" else []
                options = ["-f", ROOT / "Makefile", f"VENV={sys.prefix}", *made, *rehearse]
                printed += run([*line.split(), *options], folder)
            else:
                printed += run(line, folder, **variables)
    return printed


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_readme_and_its_demo_beside_an_earlier_result(tmp_path, monkeypatch):
    (earlier := tmp_path / "veilfed-demo-1").mkdir()
    monkeypatch.setitem(ENVIRONMENT, "VEILFED_HOME", str(tmp_path / "own-home"))
    printed, demo = follow("README.md", tmp_path), tmp_path / "veilfed-demo-2"
    assert "pytest" in printed and "Description by target" in printed
    assert "Round 20/20" in printed and "Results are in veilfed-demo-2" in printed
    assert not any(earlier.iterdir()) and not (tmp_path / "own-home").exists()
    audit = veilfed.audit_folder(demo)
    assert audit.ok and not audit.agreement.simulated
    # The noise is real and unseeded, so the bar is far below the usual result.
    assert json.loads((demo / "summary.json").read_text())["test"]["auc"] > 0.8


def test_the_quick_start(tmp_path):
    follow("docs/quickstart.md", tmp_path)
    assert (tmp_path / "runs/first/report.html").is_file()
    predicted, table = (
        (tmp_path / name).read_text() for name in ("predictions.csv", "tumours.csv")
    )
    pairs = list(zip(predicted.splitlines()[1:], table.splitlines()[1:], strict=True))
    assert sum(row.endswith(line.partition(",")[0]) for line, row in pairs) > 0.85 * len(pairs)


def test_the_python_page(tmp_path):
    assert float(follow("docs/python.md", tmp_path).split()[0]) > 0.9
    page = (ROOT / "docs/python.md").read_text("utf-8")
    assert [name for name in veilfed.__all__ if not re.search(rf"\b{name}[(`]", page)] == []


def test_the_strategy_on_the_architecture_page(tmp_path):
    found = dict(blocks("docs/architecture.md"))
    (tmp_path / "my_strategies.py").write_text(found["python"])
    (tmp_path / "plan.toml").write_text("rounds = 5\n[task]\nclasses = 2\n" + found["toml"])
    summary = veilfed.simulate(tmp_path / "plan.toml", tmp_path / "run", seed=1, data=blobs(2000))
    assert summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["own_model", "from_opacus", "from_flower"])
def test_an_example_learns(tmp_path, name):
    printed = run([sys.executable, ROOT / f"examples/{name}.py", "run"], tmp_path)
    assert float(printed.split()[-1]) > 0.75


@pytest.mark.parametrize("plan", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.name)
def test_an_example_plan_is_valid(plan):
    assert veilfed.load_plan(plan).simulation.data


def test_every_plan_key_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)

    def keys(annotation):
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            for name, field in annotation.model_fields.items():
                yield from [] if field.exclude else [name, *keys(field.annotation)]
        for argument in getattr(annotation, "__args__", ()):
            yield from keys(argument)

    assert {key for key in keys(veilfed.Plan) if not re.search(rf"[`.\[]{key}\b", manual)} == set()
    assert veilfed.load_plan(tomllib.loads(dict(blocks("docs/plan.md")[::-1])["toml"])).rounds == 40


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
