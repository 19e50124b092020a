"""`make`'s set-up, with real pip and indexes that are folders of empty wheels."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import distributions

import pytest

from tools import set_up


def index(folder, *versions):
    (folder / "torch").mkdir(parents=True)
    names = [f"torch-{version}-py3-none-any.whl" for version in versions]
    for version, name in zip(versions, names, strict=True):
        with zipfile.ZipFile(folder / "torch" / name, "w") as wheel:
            info = f"torch-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}"
            )
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"{info}/RECORD", "")
    (folder / "torch/index.html").write_text("".join(f'<a href="{n}">{n}</a>' for n in names))
    return folder.as_uri()


@pytest.mark.skipif(sys.platform != "linux", reason="only there does PyTorch come with CUDA")
@pytest.mark.parametrize(
    ("has_gpu", "cpu_builds", "usual", "chosen"),
    [
        (False, ["2.13.0+cpu", "2.14.0+cpu"], ["2.13.0"], "2.13.0+cpu"),
        (False, [], ["2.5.0", "2.9.0", "3.0.0"], "2.9.0"),
        (True, ["2.13.0+cpu"], ["2.13.0", "2.14.0"], "2.13.0"),
    ],
)
def test_which_torch_is_installed(
    tmp_path, monkeypatch, capsys, has_gpu, cpu_builds, usual, chosen
):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    (tmp_path / "nvidia-smi").symlink_to("/bin/true" if has_gpu else "/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "installed"))
    monkeypatch.setenv("PIP_INDEX_URL", index(tmp_path / "usual", *usual))
    monkeypatch.setattr(set_up, "CPU_INDEX", index(tmp_path / "cpu", *cpu_builds))
    set_up.install_torch(sys.executable, "torch==2.13.0", "torch>=2.6,<3")
    assert [each.version for each in distributions(path=[str(tmp_path / "installed")])] == [chosen]
    assert ("3 GB" in capsys.readouterr().out) == ("+cpu" not in chosen)


def test_an_unfit_environment_is_made_anew_and_another_folder_is_kept(tmp_path):
    (tmp_path / "thesis.tex").write_text("Years of work")
    with pytest.raises(SystemExit, match="not a virtual environment"):
        set_up.make_environment(tmp_path)
    assert (tmp_path / "thesis.tex").exists()
    (tmp_path / "old").mkdir()
    (tmp_path / "old/pyvenv.cfg").write_text("version = 3.8.18")
    python = set_up.make_environment(tmp_path / "old")
    assert subprocess.check_output([python, "-V"], text=True).split()[1] == sys.version.split()[0]


def test_every_library_has_a_lowest_version_to_test():
    assert set_up.lowest("dask[distributed]>=2025.1,<2030") == "dask==2025.1"
    assert all("==" in set_up.lowest(each) for each in set_up.requirements())
