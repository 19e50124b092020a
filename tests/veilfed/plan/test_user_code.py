import sys

import pytest

import dp
from tests.support.models import write_code
from veilfed.errors import VeilfedError
from veilfed.plan.user_code import load_reference, source_files


def test_a_users_dp_and_ours_do_not_meet(tmp_path):
    write_code(tmp_path / "dp.py", "WIDTH = 7")
    write_code(tmp_path / "protocol.py", "import dp\ndef build():\n    return dp.WIDTH")
    path = list(sys.path)
    assert load_reference(tmp_path, "protocol:build")() == 7
    assert sys.modules["dp"] is dp
    assert sys.path == path
    assert not (tmp_path / "__pycache__").exists()


def test_every_file_that_can_run_is_listed(tmp_path):
    write_code(
        tmp_path / "main.py",
        """
        import json
        import nets.small
        from loose import part

        def build():
            from late import VALUE
            return nets.small.VALUE + part.VALUE + VALUE + len(json.dumps(1))
        """,
    )
    write_code(tmp_path / "nets/__init__.py", "")
    write_code(tmp_path / "nets/small.py", "from .base import VALUE")
    write_code(tmp_path / "nets/base.py", "VALUE = 10")
    write_code(tmp_path / "loose/part.py", "VALUE = 100")
    write_code(tmp_path / "late.py", "VALUE = 1000")
    write_code(tmp_path / "unrelated.py", "raise SystemExit")
    expected = ["late", "loose.part", "main", "nets", "nets.base", "nets.small"]
    assert list(source_files(tmp_path, "main:build")) == expected
    assert load_reference(tmp_path, "main:build")() == 1111


def test_a_file_that_was_not_listed_cannot_be_imported(tmp_path):
    write_code(tmp_path / "main.py", "hidden = __import__('hid' + 'den')")
    write_code(tmp_path / "hidden.py", "")
    with pytest.raises(VeilfedError, match="No module named 'hidden'"):
        load_reference(tmp_path, "main:build")


def test_an_edited_file_loads_afresh(tmp_path):
    for value in (1, 2):
        write_code(tmp_path / "main.py", f"def build(): return {value}")
        assert load_reference(tmp_path, "main:build")() == value


def test_dataclasses_work_in_user_code(tmp_path):
    source = "from __future__ import annotations\nimport dataclasses\n"
    write_code(tmp_path / "main.py", source + "@dataclasses.dataclass\nclass Net:\n    a: int = 3")
    assert load_reference(tmp_path, "main:Net")().a == 3


@pytest.mark.parametrize(
    ("reference", "source", "message"),
    [
        ("os:system", "", r"os\.py does not exist"),
        ("../main:build", "", "module:name"),
        ("main:build", "def build(:", "not valid Python"),
        ("main:build", "x = 1\n1 / 0", r"ZeroDivisionError.*main\.py, line 2"),
        ("main:build", "raise SystemExit(3)", "SystemExit"),
        ("main:build", "build = 3", "no function or class 'build'"),
    ],
)
def test_bad_code_gets_one_clear_error(tmp_path, reference, source, message):
    write_code(tmp_path / "main.py", source)
    with pytest.raises(VeilfedError, match=message):
        load_reference(tmp_path, reference)
