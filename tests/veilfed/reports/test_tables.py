import io

import pytest
from rich.console import Console

from veilfed import audit_folder
from veilfed.cli import tables as audit_tables
from veilfed.reports.description import describe_audit
from veilfed.reports.participation import setbacks_table, weights_table
from veilfed.reports.tables import TextTable, history_table


@pytest.mark.parametrize("label", ["va", "processed.switzerland", "x" * 64])
@pytest.mark.parametrize("width", [60, 80, 200])
def test_a_terminal_breaks_no_figure_and_no_heading(monkeypatch, label, width):
    headings = ["Site", *(f"Validation{n}" for n in range(6)), "Ledger"]
    row = [label, *(f"0.{n}235 ± 0.0191" for n in range(6)), "closed"]
    console = Console(file=io.StringIO(), width=width)
    monkeypatch.setattr(audit_tables, "console", console)
    audit_tables.print_table(TextTable("Sites", headings, [row], "A caption.", text_columns=1))
    shown = console.file.getvalue()
    assert all(shown.count(cell) == 1 for cell in [*headings[1:], *row[1:], "A caption."])
    assert ("continued" in shown) == (width < 200)


def test_a_long_list_of_setbacks_keeps_the_failed_attempts(run):
    audit = audit_folder(run.path)
    every, short = setbacks_table(audit, 100), setbacks_table(audit, 1)
    assert short.rows == [row for row in every.rows if "attempt failed" in row[2]]
    assert f"{len(every.rows) - 1} dropouts and 1 failed attempt" in short.caption


def test_no_chance_is_given_where_every_site_is_asked(run):
    assert "Chance" not in weights_table(audit_folder(run.path)).headings


def test_the_history_writes_a_policy_as_the_account_command_takes_it(deployment):
    account = audit_folder(deployment.run("north").path).account
    account.history[0]["policy"] = {"noise": "local", "min_sites": 3}
    assert history_table(account).rows[0][-1].endswith("noise=local, min_sites=3")


def test_warnings_come_last_on_a_terminal(run, monkeypatch):
    console = Console(file=io.StringIO())
    monkeypatch.setattr(audit_tables, "console", console)
    audit_tables.print_description(describe_audit(audit_folder(run.path)))
    assert console.file.getvalue().strip().split("\n\n")[-1].startswith("Warnings")


def test_the_history_names_the_run_of_each_event(deployment):
    audit = audit_folder(deployment.run("north").path)
    details = {row[1]: row[-1] for row in history_table(audit.account).rows}
    for event in ("approval", "release", "close"):
        assert details[event].startswith(f"run {audit.agreement.digest[:16]}")
