"""What `architecture.md` says of the tree."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("veilfed", "dp", "feddaaw", "protocol", "secure_agg")
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
    if "_pb2" not in path.name
}
MODES = re.compile(
    r"""^["'](shared|local|masks|masks\+he|(local|shared), whole site)["']$|shares_noise$|"""
    r"""\.(noise|protection) (==|!=|in) |plan\.unit (==|!=) 'site'"""
)
# The plan, the terms, each mode's own file, and text for people.
MAY_NAME_A_MODE = re.compile(
    r"veilfed/(plan/|reports/|agreement/(terms|policy|rule)\.py|workloads/\w+/terms\.py"
    r"|federation/(noise|protection)/(?!base|__init__)"
    r"|data/image_folders\.py)"  # its "masks" are those of images
)


def test_a_mode_is_named_only_where_it_belongs():
    naming = {
        path
        for path, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant | ast.Attribute | ast.Compare)
        and MODES.search(ast.unparse(node))
    }
    assert {"veilfed/agreement/terms.py", "veilfed/federation/noise/shared.py"} <= naming
    assert {path for path in naming if not MAY_NAME_A_MODE.match(path)} == set()


@pytest.mark.parametrize("side", ["site", "coordinator"])
def test_each_sides_round_fits_one_screen(side):
    tree = ast.parse(SOURCES[f"veilfed/federation/{side}/round.py"])
    (found,) = (node for node in tree.body if getattr(node, "name", "") == "play_round")
    assert found.end_lineno - found.lineno < 40


def test_no_two_public_classes_share_a_name():
    names = Counter(re.findall(r"^class ([A-Z]\w+)", "".join(SOURCES.values()), re.M))
    assert [name for name, count in names.items() if count > 1] == []
