"""Holding a folder's models and its summary to the digests in a signed closing entry."""

from contextlib import suppress
from pathlib import Path

import safetensors

from dp import accountant
from dp.accountant import Release
from veilfed.agreement.run_folder import (
    RunFolder,
    result_digest,
    site_models_digest,
    summary_digest,
)
from veilfed.audit.coordinator_log import CoordinatorLog
from veilfed.audit.findings import Audit, Finding
from veilfed.audit.site_ledger import SiteLedger, same_epsilon
from veilfed.errors import VeilfedError
from veilfed.workloads.studies.state import read_sums
from veilfed.workloads.studies.workload import study_maker


def check_results(
    result: Audit, folder: RunFolder, log: CoordinatorLog, sound: list[SiteLedger]
) -> None:
    """For a coordinator's folder whose log is closed. `sound` are the ledgers without a fault."""
    assert log.close
    if folder.summary.exists():
        _check_summary(result, folder, log, sound)
    else:
        result.notes.append(f"{folder.summary} is missing, so it was not checked.")
    check_model(result, log.party, folder, log.close.model)
    if folder.delivered.result.exists():
        signed = [ledger.close.model for ledger in sound if ledger.close]
        key = folder.delivered.model_key
        found = folder.delivered.file_digest(key.read_bytes() if key.is_file() else None)
        _compare(
            result, log.party, folder.delivered.result, found, found if found in signed else ""
        )
    found = site_models_digest(folder)
    _compare(result, log.party, folder.path / "sites", found, log.close.site_models)


def check_trained(result: Audit, folder: RunFolder, log: CoordinatorLog) -> None:
    """The sites signed the trained values. The coordinator's file must hold just those."""
    if not (log.close and log.close.result and folder.file_digest() == (log.close.model or "")):
        return  # a file that is missing or changed is reported as such
    plan, tensors = result.terms.plan, None
    if plan.study_table:
        tensors = read_sums(
            folder.result, result.terms, None if plan.study else study_maker(plan)()
        )
    else:
        with (
            suppress(safetensors.SafetensorError, TypeError, ValueError),
            safetensors.safe_open(folder.result, "numpy") as file,
        ):
            tensors = {name: file.get_tensor(name) for name in log.close.trained}
    if tensors is None or result_digest(tensors) != log.close.result:
        reason = "it does not hold the result that the sites signed."
        result.problems.append(Finding(log.party, str(folder.result), reason))


def check_model(
    result: Audit, party: str, folder: RunFolder, signed: str | None, keyed: bool = False
) -> None:
    key = None
    if keyed and folder.result.is_file():
        if not folder.model_key.is_file():
            reason = "it is missing, and the model cannot be checked without it."
            result.problems.append(Finding(party, str(folder.model_key), reason))
            return
        with folder.model_key.open("rb") as file:
            key = file.read(1024)
    _compare(result, party, folder.result, folder.file_digest(key), signed)


def _compare(result: Audit, party: str, path: Path, found: str | None, signed: str | None) -> None:
    """A model may be withheld from an auditor, but none may be changed or added."""
    if found is None and signed is not None:
        result.notes.append(f"{path} is missing, so it was not checked.")
    elif found != signed:
        reason = "this is not the model that the closing entry names."
        result.problems.append(Finding(party, str(path), reason))


def _check_summary(
    result: Audit, folder: RunFolder, log: CoordinatorLog, sound: list[SiteLedger]
) -> None:
    """The signature shows an edit. The ledgers show a coordinator that signed a false figure."""
    assert log.close
    faults = []
    try:
        summary = folder.read_summary()
        delta = result.agreement.plan.privacy.delta
        for ledger in sound:
            claim, epsilon = summary["sites"][ledger.party], ledger.result.epsilon
            is_right = same_epsilon(claim["epsilon"], epsilon, ledger.result.releases, delta)
            if not is_right or claim["delta"] != (delta if result.private else None):
                reason = f"it gives {claim}, but the ledger's epsilon is {epsilon}."
                faults.append((ledger.party, reason))
        if result.private and "guarantee" in summary and len(sound) == len(result.sites):
            caps = [
                s.approval.terms.at_cap for s in result.sites.values() if s.approval and s.spends
            ]
            largest: list[Release] = max(
                caps, key=lambda cap: accountant.epsilon(cap, delta), default=[]
            )
            due = accountant.epsilon(largest, delta)
            if not same_epsilon(summary["guarantee"], due, largest, delta):
                faults.append((log.party, f"it gives another guarantee than the ledgers' {due}."))
        if summary["rounds"] != log.close.rounds:
            reason = f"it gives {summary['rounds']} rounds, and the log {log.close.rounds}."
            faults.append((log.party, reason))
        # A crash can leave the summary of an earlier closing entry.
        if not faults and summary_digest(summary) not in log.summaries:
            faults.append((log.party, "this is not the summary that the closing entry names."))
    except (VeilfedError, KeyError, TypeError, OverflowError):
        faults.append((log.party, "it is damaged or lacks a site."))
    result.problems += [Finding(party, str(folder.summary), reason) for party, reason in faults]
