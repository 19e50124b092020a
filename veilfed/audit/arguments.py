"""Telling an auditor's own slip, such as the wrong folder or digest, from a faulty record."""

from pathlib import Path

from veilfed.agreement.agreement import Agreement, plan_digest
from veilfed.agreement.home_folder import HomeFolder
from veilfed.agreement.run_folder import RunFolder
from veilfed.errors import VeilfedError
from veilfed.text import listed

# A forger would have to search 2^128 rosters to match this many digits.
LEAST_DIGEST_DIGITS = 32


def run_folder(path: Path | str) -> RunFolder:
    """The run folder at `path`. If there is none, the error names those near it."""
    path = Path(path)
    if RunFolder(path).holds_run:
        return RunFolder(path)
    fault = "it has no run.json" if path.is_dir() else "it is a file"
    if not path.exists():
        fault = "it does not exist"
    near = [*path.parents[:2], *sorted(path.glob("*/")), *sorted(HomeFolder(path).runs.glob("*/"))]
    runs = [str(place) for place in near if RunFolder(place).holds_run]
    remedy = "Name the coordinator's --out folder, or the one that `veilfed site` printed."
    if runs:
        remedy = f"Did you mean {'one of ' * (len(runs) > 1)}{listed(runs)}?"
    raise VeilfedError(f"{path} is not a run folder: {fault}. {remedy}")


def check_site_home(home: HomeFolder) -> None:
    """A coordinator's home looks just like that of a site which has lost all but its keys."""
    if not (home.account.exists() or home.runs.exists() or home.last_spend_files()):
        raise VeilfedError(
            f"{home.path} holds the card of {home.read_card().name}, but no account and no runs. "
            "If that is a coordinator, audit its --out folder. If it is a site, its account is "
            "lost: put it back, or use `veilfed recover`."
        )


def coordinator_folder(path: Path | str, agreement: Agreement) -> RunFolder:
    folder = RunFolder(Path(path))
    if not folder.log.is_file():
        raise VeilfedError(f"{path} is not a coordinator's folder: it has no log.")
    if folder.holds_run and (other := folder.read_agreement().digest) != agreement.digest:
        raise VeilfedError(
            f"{path} holds run {other[:16]}, and the site's folder run {agreement.digest[:16]}. "
            "Name the coordinator's folder for the same run."
        )
    return folder


def digest_digits(typed: str, agreement: Agreement) -> str:
    digits = "".join(typed.replace("-", " ").split()).lower()
    if not LEAST_DIGEST_DIGITS <= len(digits) <= 64 or digits.strip("0123456789abcdef"):
        raise VeilfedError(
            f"A digest has {LEAST_DIGEST_DIGITS} to 64 hexadecimal digits, and {typed[:80]!r} "
            "does not. Copy it as `veilfed roster` or `veilfed approve` showed it."
        )
    if plan_digest(agreement).startswith(digits):
        raise VeilfedError(
            "That is the plan digest. It matches, but it does not cover the parties' keys. Give "
            "the run digest: the one compared by phone, which a statement made with --roster names."
        )
    return digits
