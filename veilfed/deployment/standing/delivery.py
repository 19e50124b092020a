"""With encryption the coordinator has no result, so each site seals its own for the analyst."""

import hashlib
from contextlib import suppress

from cryptography.exceptions import InvalidSignature

from dp.ledger import read_lines, signed_entry
from protocol.errors import ProtocolError
from protocol.keys import Identity
from veilfed.agreement.files import write_atomically
from veilfed.agreement.request import RunRequest
from veilfed.agreement.run_folder import RunFolder, keyed


def sealed_result(request: RunRequest, folder: RunFolder) -> bytes | None:
    """From a site's own folder, if the run was encrypted."""
    if not (folder.model_key.exists() and folder.result.exists()):
        return None
    key = folder.model_key.read_bytes()
    secret = bytes([len(key)]) + key + folder.result.read_bytes()
    return request.analyst.seal(secret, _context(request))


def open_delivery(
    identity: Identity, request: RunRequest, site: str, box: bytes, folder: RunFolder
) -> bool:
    """Keep the result in the analyst's folder, if it is the one that the site signed."""
    agreement = request.agreement
    with suppress(ProtocolError, InvalidSignature, LookupError, ValueError):
        secret, (*_, line) = (
            identity.unseal(box, _context(request)),
            read_lines(folder.ledger(site)),
        )
        key, result = secret[1 : 1 + secret[0]], secret[1 + secret[0] :]
        close = signed_entry(line, agreement.roster.sites[site].verify)
        due = agreement.digest, keyed(hashlib.sha256(result).hexdigest(), key)
        if (close["ledger"], close["model"]) == due:
            delivered = folder.delivered
            delivered.path.mkdir(exist_ok=True)
            write_atomically(delivered.model_key, key)
            write_atomically(
                delivered.sums if agreement.plan.study_table else delivered.model, result
            )
            return True
    return False


def _context(request: RunRequest) -> bytes:
    return b"veilfed result\0" + request.agreement.digest.encode()
