import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.audited import Deployment, troubled_run
from veilfed.agreement.run_folder import RunFolder


@pytest.fixture(scope="session")
def troubled(tmp_path_factory):
    return troubled_run(tmp_path_factory.mktemp("troubled"))


@pytest.fixture
def run(troubled, tmp_path):
    return RunFolder(shutil.copytree(troubled.folder.path, tmp_path / "run"))


@pytest.fixture(scope="session")
def first_deployment(tmp_path_factory):
    return Deployment.make(tmp_path_factory.mktemp("deployed"))


@pytest.fixture
def deployment(first_deployment, tmp_path):
    return first_deployment.copy(tmp_path)


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
    if found is None:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, timeout=0)
