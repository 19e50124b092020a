"""The real command line, with taps. faults.py starts each of its parties through this file.

A party takes one order at a time from FOLDER/NAME.order, and carries it out after a given number
of points: before and after each sync to disk, each request, and each reply that it takes in. It
writes what it did, and what passed through it, to FOLDER/NAME.witness.
"""

import gc
import hashlib
import json
import logging
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

os.environ["GRPC_VERBOSITY"] = "NONE"


from dp.ledger import line_hash, read_lines
from protocol import frames, rounds_pb2
from protocol.client import Client
from protocol.switchboard import Switchboard
from veilfed import cli
from veilfed.federation.coordinator.coordinator import Coordinator
from veilfed.federation.job import Job
from veilfed.federation.site.updates import FreshUpdates, HeldUpdates

FOLDER, NAME = Path.cwd(), sys.argv.pop(1)
ORDER = FOLDER / f"{NAME}.order"
now = {"points": 0, "stage": "start", "when": None}


def witness(event, **fields):
    with (FOLDER / f"{NAME}.witness").open("ab", buffering=0) as file:
        file.write(json.dumps({"event": event, **fields}).encode() + b"\n")


def due(*kinds):
    """Take the order, if it is of one of these kinds and its moment has come."""
    try:
        order = json.loads(ORDER.read_bytes())
    except FileNotFoundError:
        return None
    if order["kind"] not in kinds or (order["at_the_end"] and now["stage"] != "finish"):
        return None
    now["points"] += 1
    if now["points"] <= order["skip"]:
        return None
    now["points"] = 0
    witness("fault", kind=order["kind"], stage=now["stage"])
    ORDER.unlink()
    return order["kind"]


def point():
    if threading.current_thread() is threading.main_thread():
        kind = due("kill", "freeze")
        if kind == "kill":
            psutil.Process().kill()
        if kind == "freeze":
            psutil.Process().suspend()


def tap(owner, name):
    """Replace `owner.name` with a function that gets the original as its first argument."""

    def install(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(original, *arguments))

    return install


def checksum(vector):
    """Linear, so that the checksum of a sum is the sum of the checksums."""
    return int(np.dot(vector, np.arange(1, 2 * vector.size, 2, dtype=np.uint32)))


@tap(os, "fsync")
def _sync(original, descriptor):
    point()
    original(descriptor)
    point()


@tap(Job, "apply_sum")
def _apply_sum(original, job, state, attempt, weights, total):
    before, summed = hashlib.sha256(state["model"]).hexdigest(), checksum(total)
    result = original(job, state, attempt, weights, total)
    after = hashlib.sha256(result[0]["model"]).hexdigest()
    when = [attempt.round, attempt.number]
    witness("sum", when=when, sites=sorted(weights), checksum=summed, before=before, after=after)
    return result


def _vector(original, self, turn, attempt, weights):
    vector = original(self, turn, attempt, weights)
    witness("update", when=attempt.when, checksum=checksum(vector))
    return vector


for updates in (FreshUpdates, HeldUpdates):
    tap(updates, "vector")(_vector)


@tap(Client, "serve")
def _serve(original, self, handle):
    (ledger,) = FOLDER.glob(f"{NAME}/runs/*/ledgers/{NAME}.jsonl")

    def watched(packet):
        request = rounds_pb2.Request.FromString(packet.header)
        now.update(stage=request.WhichOneof("step"), when=[request.round, request.attempt])
        point()
        answer = handle(packet)
        reply = rounds_pb2.Reply.FromString(answer.header)
        step, lines = reply.WhichOneof("step"), list(map(line_hash, reply.ledger_lines))
        on_disk = json.loads([*read_lines(ledger)][-1]) if step == "upload" else {}
        covered = [on_disk.get(key) for key in ("kind", "round", "attempt")]
        witness("reply", step=step, when=now["when"], lines=lines, on_disk=covered)
        point()
        return answer

    return original(self, watched)


@tap(frames, "split")
def _split(original, identifier, packet):
    parts = list(original(identifier, packet))
    kind = due("cut", "duplicate") if len(parts) > 1 and NAME != "coordinator" else None
    if kind == "cut":
        yield from parts[:-1]
        time.sleep(0.02)
        raise ConnectionError  # gRPC drops the stream
    yield from parts * (2 if kind == "duplicate" else 1)


@tap(Switchboard, "exchange")
def _exchange(original, self, requests, *limits):
    for request in list(requests.values())[:1]:
        now["stage"] = rounds_pb2.Request.FromString(request.header).WhichOneof("step")
    for reply in original(self, requests, *limits):
        point()
        yield reply


@tap(Coordinator, "_summing")
def _summing(original, self, shape, sites, cohorts):
    """Hold rounds back while no fault waits, or restarts would let the run outpace the faults."""
    while not (FOLDER / "no-more-faults").exists():
        targets = {path.stem for path in FOLDER.glob("*.order")}
        if targets & {NAME, *sites.link.connected()}:
            break
        time.sleep(0.02)
    return original(self, shape, sites, cohorts)


logging.getLogger("grpc").setLevel(logging.CRITICAL)  # it would log each cut as a traceback
gc.set_threshold(100_000)  # or much of each restart goes to collecting during imports
cli.main()
