"""A site's mark on its own folder for a run.

A coordinator holds a copy of each ledger, so a ledger alone does not show whose a folder is. This
signature is never sent to it.
"""

from protocol.keys import Identity
from veilfed.errors import VeilfedError
from veilfed.runs.agreement import Agreement
from veilfed.runs.files import read_json, write_json
from veilfed.runs.folder import RunFolder

OWNER_FILE = "owner.json"


def open_own_folder(folder: RunFolder, agreement: Agreement, identity: Identity) -> None:
    folder.open_for(agreement)
    if folder_owner(folder, agreement) != identity.name:
        signature = identity.sign(_statement(agreement)).hex()
        mark = {"version": 1, "site": identity.name, "signature": signature}
        write_json(folder.path / OWNER_FILE, mark)


def folder_owner(folder: RunFolder, agreement: Agreement) -> str | None:
    """The site of the roster that has marked this folder, if one has."""
    try:
        mark = read_json(folder.path / OWNER_FILE)
        card, signature = agreement.roster.sites[mark["site"]], bytes.fromhex(mark["signature"])
    except (VeilfedError, KeyError, TypeError, ValueError):
        return None
    return card.name if card.verify(_statement(agreement), signature) else None


def _statement(agreement: Agreement) -> bytes:
    return b"veilfed own folder\0" + agreement.digest.encode()
