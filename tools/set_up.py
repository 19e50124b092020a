"""Make a virtual environment with veilfed in it. The Makefile runs this.

It avoids newer syntax, so that a Python that is too old can still say so.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LEAST_PYTHON = (3, 11)
CPU_INDEX = os.environ.get("TORCH_CPU_INDEX", "https://download.pytorch.org/whl/cpu")


def say(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def succeeds(*command: object, quietly: bool = False) -> bool:
    output = subprocess.DEVNULL if quietly else None
    try:
        return subprocess.call(list(map(str, command)), stdout=output, stderr=output) == 0
    except OSError:
        return False


def make_environment(folder: Path) -> Path:
    """Its Python. An environment that is too old, or has lost its Python or pip, is made anew."""
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    check = f"import pip, sys; assert sys.version_info >= {LEAST_PYTHON}"
    if succeeds(python, "-c", check, quietly=True):
        return python
    version = sys.version.split()[0]
    if sys.version_info < LEAST_PYTHON:
        sys.exit(
            f"veilfed needs Python 3.11 or later, and {sys.executable} is {version}. "
            "Install a newer one, and name it: make demo PYTHON=python3.12"
        )
    if folder.exists() and any(folder.iterdir()) and not (folder / "pyvenv.cfg").is_file():
        sys.exit(f"{folder} is not a virtual environment. Name another folder: make VENV=FOLDER")
    say(f"Making {folder}, with Python {version}")
    if not succeeds(sys.executable, "-m", "venv", "--clear", folder):
        sys.exit("Python could not make it. On Debian and Ubuntu, install python3-venv.")
    return python


def installer(python: Path) -> "list[object]":
    """Most modules are never imported, so each is compiled on first use if Python may keep that."""
    return [python, "-m", "pip", "install", *([] if sys.dont_write_bytecode else ["--no-compile"])]


def install_torch(python: Path, tested: str, allowed: str) -> None:
    """The tested release where it has a wheel, or else any that veilfed allows."""
    pip = [*installer(python), "--only-binary=torch"]
    # Only on Linux does the usual wheel bring CUDA.
    if sys.platform == "linux" and not succeeds("nvidia-smi", "-L", quietly=True):
        say("No GPU is here, so looking for PyTorch's CPU build: about 200 MB")
        # Nothing else is taken from that index, and a machine that cannot reach it soon gives up.
        alone = [*pip, "--no-deps", "--retries=1", "--timeout=15"]
        own_index = ["--index-url", CPU_INDEX]
        if succeeds(*alone, "--dry-run", f"{tested}+cpu", quietly=True):
            own_index = []  # your own mirror has it
        if succeeds(*alone, *own_index, f"{tested}+cpu") or succeeds(*alone, *own_index, allowed):
            return
    say("Installing PyTorch" + (" with CUDA: about 3 GB" if sys.platform == "linux" else ""))
    if not (succeeds(*pip, tested) or succeeds(*pip, allowed)):
        sys.exit(f"pip found no {allowed} for this machine and this Python. Its reason is above.")


def requirements() -> "list[str]":
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    return sum((extras[name] for name in extras if name != "dev"), project["dependencies"])


def lowest(requirement: str) -> str:
    """A constraint, which can have no extras."""
    return "==".join(re.findall(r"^([\w-]+).*?>=([\d.]+)", requirement)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dev", action="store_true", help="with all that the tests need")
    parser.add_argument("--lowest", action="store_true", help="the lowest versions that we allow")
    options = parser.parse_args()
    python = make_environment(options.folder)
    if sys.version_info < LEAST_PYTHON:
        sys.exit(not succeeds(python, *sys.argv))

    pins = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    if options.lowest:
        pins = [lowest(requirement) for requirement in requirements()]
    tested, allowed = (
        next(line for line in lines if re.match(r"torch\W", line))
        for lines in (pins, requirements())
    )
    if not succeeds(python, "-m", "pip", "show", "torch", quietly=True):
        install_torch(python, tested, tested if options.lowest else allowed)
    constraints = options.folder / "constraints.txt"
    constraints.write_text("\n".join(pin for pin in pins if pin != tested), "utf-8")
    say(f"Installing veilfed and its libraries: about {450 if options.dev else 200} MB")
    project = f"{ROOT}[dev]" if options.dev else ROOT
    sys.exit(not succeeds(*installer(python), "-c", constraints, "-e", project))


if __name__ == "__main__":
    main()
