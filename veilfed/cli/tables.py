"""Audits and their tables on the terminal."""

import rich.table
from rich import box

from veilfed.audit.findings import Audit, HomeAudit
from veilfed.cli.terminal import console, errors, text
from veilfed.reports.description import Description, describe_audit
from veilfed.reports.site_report import fallback_in_words
from veilfed.reports.tables import (
    TextTable,
    history_table,
    lifetime_table,
    round_tables,
    sites_table,
)
from veilfed.text import printable

MOST_ROUNDS = 50
_STYLES = {"verified": "bold green", "unfinished": "bold yellow", "failed": "bold red"}


def print_audit(audit: Audit | HomeAudit, every_round: bool = False) -> None:
    """The verdict comes last, where a terminal leaves it in view."""
    if isinstance(audit, HomeAudit):
        for run in audit.runs:
            _print_run(run, every_round)
            print_verdict(run)
            console.print()
        if audit.account:
            print_table(history_table(audit.account))
    else:
        _print_run(audit, every_round)
    if audit.account:
        print_table(lifetime_table(audit.account))
    if isinstance(audit, HomeAudit) and audit.account:
        console.print(text(fallback_in_words(audit)), soft_wrap=False, end="\n\n")
    print_verdict(audit)


def print_verdict(audit: Audit | HomeAudit) -> None:
    """Wrapped between words for a person, and one line for a script."""
    unprotected = isinstance(audit, Audit) and not audit.private
    style = _STYLES["failed" if unprotected else audit.verdict]
    console.print(text(audit.headline, style), soft_wrap=not console.is_terminal)


def print_problems(audit: Audit | HomeAudit) -> None:
    """An unfinished run has none, so its verdict says why the command fails."""
    runs = audit.runs if isinstance(audit, HomeAudit) else []
    problems = dict.fromkeys(problem for part in (audit, *runs) for problem in part.problems)
    for problem in problems or [audit.headline]:
        errors.print(text(problem, "red"))


def print_table(table: TextTable) -> None:
    for part in table.split(console.width):
        _print_part(part)


def _print_part(table: TextTable) -> None:
    shown = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    for column, heading in enumerate(table.headings):
        figure = table.is_figure(column)
        # Fold rather than cut, so that a narrow terminal hides no digit.
        shown.add_column(text(heading), justify="right" if figure else "left", overflow="fold")
    shown.columns[0].no_wrap = table.has_short_labels
    for row in table.rows:
        shown.add_row(*(text(printable(cell)) for cell in row))
    console.print(text(table.title, "bold"))
    console.print(shown)
    if table.caption:
        console.print(text(table.caption, "dim"), soft_wrap=False)
    console.print()


def print_description(description: Description) -> None:
    """Warnings come last, where a terminal leaves them in view."""
    sections = description.sections.items()
    for heading, sentences in sorted(sections, key=lambda part: part[1] is description.warnings):
        console.print(text(heading, "bold yellow" if sentences is description.warnings else "bold"))
        _print_list(sentences)


def _print_list(sentences: list[str]) -> None:
    """Indented, so that no quoted text can start a line, however it is wrapped."""
    listed = rich.table.Table.grid(padding=(0, 1))
    listed.add_column(no_wrap=True, min_width=2)
    listed.add_column(overflow="fold")
    for sentence in sentences:
        listed.add_row(" -", text(printable(sentence)))
    if sentences:
        console.print(listed)
        console.print()


def _print_run(audit: Audit, every_round: bool) -> None:
    name, roster = audit.known_roster
    console.print(f"{'Run':{len(name)}}  {audit.agreement.digest}\n{name}  {roster}\n")
    widest = max(7, *map(len, audit.sites)) + 2
    width = max(1, (console.width - 8) // widest)
    for table in round_tables(audit, None if every_round else MOST_ROUNDS, width):
        print_table(table)
    print_table(sites_table(audit))
    _print_list(describe_audit(audit).warnings + audit.notes)
