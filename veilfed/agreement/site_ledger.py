"""Opening a site's ledger for a run. Its first entry is the approval."""

from dataclasses import dataclass

from dp.ledger import Ledger
from dp.terms import Terms
from protocol.keys import Identity
from veilfed import SOFTWARE
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.run_folder import RunFolder


@dataclass(frozen=True)
class Consent:
    approver: str
    purpose: str


def open_ledger(
    agreement: Agreement, identity: Identity, folder: RunFolder, terms: Terms, approval: Consent
) -> Ledger:
    # Nothing leaves a simulation, so it need not wait for the disk.
    path, sync = folder.ledger(identity.name), not agreement.simulated
    ledger = Ledger(
        path, identity.sign, identity.card.verify, SOFTWARE, name=agreement.digest, sync=sync
    )
    if not ledger.length:
        ledger.append(
            "approval",
            site=identity.name,
            run=agreement.digest,
            roster=agreement.roster.digest,
            unit=agreement.plan.unit,
            simulated=agreement.simulated,
            approver=approval.approver,
            purpose=approval.purpose,
            terms=terms.to_fields(),
        )
    return ledger


def approved_terms(ledger: Ledger) -> Terms:
    """The terms on the ledger hold for the whole run, whatever a later release would calibrate."""
    return Terms.from_fields(next(ledger.entries())["terms"])
