"""A worker's side of a simulation whose sites are spread over several processes."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from protocol.keys import Identity
from protocol.link import Packet
from protocol.roster import Roster
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.pinned_files import pinned_files
from veilfed.errors import VeilfedError
from veilfed.federation.outcome import Outcome
from veilfed.simulation.local_link import Handler
from veilfed.simulation.sites import SiteHost
from veilfed.simulation.worker_link import unpack_records
from veilfed.simulation.workers import Message, Part

# A caller that was killed never says goodbye, so a lasting worker drops its oldest simulation.
MAX_HOSTED = 8


class _Hosted:
    def __init__(self, agreement: Agreement) -> None:
        if pinned_files(agreement.plan) != agreement.files:
            raise VeilfedError(
                f"A worker has other files in {agreement.folder} than the plan was run with. "
                "Put the plan's folder on a file system that all workers share."
            )
        self.host = SiteHost(agreement)
        self.scratch = tempfile.TemporaryDirectory(prefix="veilfed-")
        self.handlers: dict[str, Handler] = {}
        self.finished: dict[str, Outcome] = {}


_hosted: dict[str, _Hosted] = {}


def host(message: Message) -> Message:
    key = message.fields["key"]
    if given := message.fields.get("agreement"):
        if len(_hosted) >= MAX_HOSTED:
            _hosted.pop(next(iter(_hosted))).scratch.cleanup()
        roster, folder = Roster.from_json(given["roster"]), Path(given["folder"])
        _hosted[key] = _Hosted(
            Agreement(given["plan"], roster, given["files"], given["seed"], folder)
        )
    hosted = _find(key)
    for text, records in zip(message.fields["identities"], message.parts, strict=True):
        identity = Identity.from_json(text)
        on_finish = partial(hosted.finished.__setitem__, identity.name)
        site = hosted.host.site(
            identity, unpack_records(records), Path(hosted.scratch.name), on_finish
        )
        hosted.handlers[site.name] = hosted.host.handler(site)
    return Message({})


def deliver(message: Message) -> Message:
    """The parts of the answer are the models of sites that finished, then the replies."""
    hosted, places = _find(message.fields["key"]), message.fields["sites"]
    payloads = message.parts[len(places) :]
    answered, replies = [], []
    for (site, place), header in zip(places.items(), message.parts, strict=False):
        if (reply := hosted.handlers[site](Packet(bytes(header), payloads[place]))) is not None:
            answered.append(site)
            replies += [reply.header, bytes(reply.payload)]
    finished, dtype = [], None
    models: list[Part] = []
    while hosted.finished:
        site, outcome = hosted.finished.popitem()
        finished.append([site, outcome.rounds, outcome.personal is not None])
        dtype = outcome.model.dtype.str
        models.append(outcome.model.tobytes())
        if outcome.personal is not None:
            models.append(outcome.personal.astype(np.float32).tobytes())
    return Message({"answered": answered, "finished": finished, "dtype": dtype}, models + replies)


def leave(message: Message) -> Message:
    if hosted := _hosted.pop(message.fields["key"], None):
        hosted.scratch.cleanup()
    return Message({})


def _find(key: str) -> _Hosted:
    if key not in _hosted:
        raise VeilfedError(
            "A worker no longer holds this simulation's sites: it restarted, or more than "
            f"{MAX_HOSTED} simulations share it. Run the simulation again."
        )
    # Moved to the end, so that the one dropped is the longest idle.
    _hosted[key] = _hosted.pop(key)
    return _hosted[key]
