import pytest

from tests.support.standing import Standing


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def parties(tmp_path):
    with Standing(tmp_path) as parties:
        yield parties
