import codecs
import errno
import hashlib
import json
import os
import re

import pytest
from cryptography.exceptions import InvalidSignature

from dp import ledger as ledger_module
from dp.errors import LedgerError, RestoredLedgerError
from dp.ledger import Ledger, LedgerCopy, LineError, signed_entry
from tests.support.signer import Signer

KEY = Signer()


def open_ledger(path, key=KEY, name="this run", **options):
    return Ledger(path, key.sign, key.verify, "test 1", name=name, **options)


def filled(path, count=4, key=KEY, note=""):
    ledger = open_ledger(path, key, sync=False)
    for number in range(count):
        ledger.append("spend", round=number, note=note)
    return ledger


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledgers" / "site.jsonl"


def test_the_format_can_be_checked_without_this_package(path):
    filled(path, note='é\n\u2028,"signature":"00"}')
    previous = "0" * 64
    for index, line in enumerate(path.read_bytes().splitlines()):
        entry = json.loads(line)
        assert (entry["version"], entry["index"], entry["previous"]) == (1, index, previous)
        signed = b"veilfed ledger line\n" + line[: line.rindex(b',"signature":')] + b"}"
        KEY.verify(signed, bytes.fromhex(entry["signature"]))
        previous = hashlib.sha256(line).hexdigest()
    assert (open_ledger(path).length, open_ledger(path).head) == (4, previous)


def test_any_stretch_of_lines_can_be_read_back(path):
    ledger = filled(path, 300)
    lines = path.read_bytes().splitlines()
    for index in (0, 43, 44, 45, 299, 300, 301):
        assert ledger.lines_from(index) == lines[index:]
    assert [entry["round"] for entry in ledger.entries()] == list(range(300))


def test_no_byte_of_a_line_can_change(path):
    line = filled(path, 1).last_line
    assert signed_entry(line, KEY.verify)["round"] == 0
    for place in range(len(line)):
        for bit in (1, 32):
            changed = line[:place] + bytes([line[place] ^ bit]) + line[place + 1 :]
            with pytest.raises(InvalidSignature):
                signed_entry(changed, KEY.verify)


@pytest.mark.parametrize(
    ("order", "number"), [([0, 2, 3], 2), ([0, 2, 1, 3], 2), ([0, 1, 1, 2], 3), ([1, 2], 1)]
)
def test_lines_out_of_place_are_named(path, order, number):
    lines = filled(path).lines_from(0)
    path.write_bytes(b"".join(lines[index] + b"\n" for index in order))
    with pytest.raises(LineError, match=f"line {number}: .*removed, repeated or reordered"):
        open_ledger(path)


def test_a_torn_last_line_is_dropped_at_the_next_write(path):
    filled(path)
    path.write_bytes(path.read_bytes()[:-9])
    open_ledger(path).append("close")
    assert [entry["kind"] for entry in open_ledger(path).entries()] == ["spend"] * 3 + ["close"]


def test_the_whole_line_is_in_the_file_when_it_is_synced(path, monkeypatch):
    filled(path)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda _: synced.append(path.read_bytes()))
    open_ledger(path).append("close")
    assert synced == [path.read_bytes()]


def test_on_macos_a_line_is_flushed_from_the_drives_cache(path, monkeypatch):
    fcntl, asked = pytest.importorskip("fcntl"), []
    filled(path)
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, call: asked.append((call, path.read_bytes())))
    open_ledger(path).append("close")
    assert asked == [(51, path.read_bytes())]


def test_a_full_disk_leaves_the_ledger_as_it_was(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    filled(path)
    ledger, before = open_ledger(path), path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(LedgerError, match="No space left"):
        patch.setattr(os, "fsync", full)
        ledger.append("spend")
    assert (path.read_bytes(), ledger.length) == (before, 4)
    ledger.append("close")
    assert open_ledger(path).length == 5


@pytest.mark.parametrize("change", ["appended", "cut", "deleted"])
def test_a_file_changed_while_in_use_takes_no_more(path, change):
    ledger = filled(path)
    if change == "appended":
        open_ledger(path).append("spend")
    elif change == "cut":
        path.write_bytes(ledger.lines_from(0)[0] + b"\n")
    else:
        path.unlink()
    with pytest.raises(LedgerError):
        ledger.append("spend")


def test_a_restored_ledger_shows_when_its_later_line_comes_back(path):
    lines = filled(path).lines_from(0)
    path.write_bytes(lines[0] + b"\n" + lines[1] + b"\n")
    restored = open_ledger(path)
    for harmless in (lines[0], lines[1], b"", b"{}", lines[3].replace(b'"round":3', b'"round":9')):
        restored.check_shown(harmless)
    restored.append("enter")
    for later in lines[2:]:
        with pytest.raises(RestoredLedgerError):
            restored.check_shown(later)


def test_a_line_of_another_ledger_with_the_same_key_proves_nothing(path, tmp_path):
    ledger, other = filled(path, 2), open_ledger(tmp_path / "other", name="another run")
    for _ in range(4):
        other.append("spend")
        ledger.check_shown(other.last_line)
    with pytest.raises(LedgerError, match="another run"):
        open_ledger(other.path)


def test_times_do_not_show_how_long_a_step_took(path):
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\+00:00", open_ledger(path).append("spend")["time"])


def test_a_copy_takes_only_lines_that_continue_it(path, tmp_path):
    lines = filled(path).lines_from(0)
    fork = filled(tmp_path / "fork", note="other").lines_from(0)
    stranger = filled(tmp_path / "stranger", key=Signer()).lines_from(0)
    copy = LedgerCopy(tmp_path / "copy", KEY.verify)
    assert [entry["round"] for entry in copy.extend(lines[:2])] == [0, 1]
    for wrong in ([lines[3]], [lines[2], lines[2]], fork[2:], stranger[2:], [lines[2] + b"\n"]):
        with pytest.raises(LineError):
            copy.extend(wrong)
    copy.extend(lines[2:])
    assert copy.path.read_bytes() == path.read_bytes()


def test_a_later_format_is_named(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ledger_module, "VERSION", 2)
        filled(path)
    with pytest.raises(LineError, match="format 2"):
        open_ledger(path)


def test_an_overlong_line_is_neither_written_nor_read(path):
    ledger = filled(path)
    with pytest.raises(LedgerError, match="at most"):
        ledger.append("spend", note="x" * 2**20)
    path.write_bytes(b"x" * 2**21)
    with pytest.raises(LedgerError, match="no ledger"):
        open_ledger(path)


def test_a_ledger_that_went_through_windows_reads_the_same_and_goes_on(path):
    lines = filled(path).lines_from(0)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    ledger = open_ledger(path)
    ledger.append("close")
    for start in range(4):
        assert ledger.lines_from(start) == [*lines[start:], ledger.last_line]
    assert open_ledger(path).head == ledger.head


def test_a_copy_takes_no_line_that_would_read_back_changed(path, tmp_path):
    line = filled(path, 1).last_line
    start = codecs.BOM_UTF8 + line[: line.rindex(b',"signature":')]
    signature = KEY.sign(ledger_module.SIGNED_PREFIX + start + b"}").hex().encode()
    for changed in (start + b',"signature":"' + signature + b'"}', line + b"\r"):
        with pytest.raises(LineError):
            LedgerCopy(tmp_path / "copy.jsonl", KEY.verify).extend([changed])
