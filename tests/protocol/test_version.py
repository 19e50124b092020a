"""Releases with one protocol version must work together, so what they exchange is pinned here."""

import hashlib
import json

from protocol import rounds_pb2, transport_pb2
from protocol.settings import PROTOCOL_VERSION
from secure_agg import messages_pb2
from veilfed.agreement.entries import SITE_ENTRY

PINNED = {2: "2e0d119888664442"}


def test_a_change_to_messages_or_ledger_fields_comes_with_a_new_version():
    digest = hashlib.sha256()
    for module in (messages_pb2, rounds_pb2, transport_pb2):
        for name, message in sorted(module.DESCRIPTOR.message_types_by_name.items()):
            digest.update(json.dumps([name, [(f.number, f.type) for f in message.fields]]).encode())
    kinds = SITE_ENTRY.json_schema()["$defs"]
    digest.update(json.dumps([(k, sorted(kinds[k]["properties"])) for k in sorted(kinds)]).encode())
    assert digest.hexdigest()[:16] == PINNED[PROTOCOL_VERSION]
