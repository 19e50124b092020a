"""Small federations on made-up data."""

import json
from collections import namedtuple
from contextlib import closing
from dataclasses import replace

import numpy as np
from safetensors.numpy import load_file

from protocol import rounds_pb2 as wire
from veilfed.agreement.run_folder import RunFolder
from veilfed.federation.noise.local import LocalNoise
from veilfed.plan.loading import load_plan
from veilfed.simulation.local_link import LocalLink
from veilfed.simulation.simulation import Simulation

FEATURES = 5


def blobs(count, seed=0, classes=2, features=FEATURES):
    """Classes around fixed centres, which a linear model mostly separates."""
    centres = np.random.default_rng(99).normal(size=(classes, features)) * 1.5
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=count)
    return (centres[y] + rng.normal(size=(count, features))).astype(np.float32), y


def site_data(sizes=(200, 300, 400, 500), **options):
    return {f"s{at}": blobs(size, at + 1, **options) for at, size in enumerate(sizes)}


def small_plan(**overrides):
    """`privacy__epsilon=1` sets privacy.epsilon."""
    tables = {
        "rounds": 3,
        "task": {"classes": [0, 1]},
        "model": {"name": "linear"},
        "training": {
            "batch_size": 50,
            "optimizer": "sgd",
            "learning_rate": 0.5,
            "momentum": 0,
            "schedule": "constant",
            "averaging": 0,
        },
        "privacy": {"clip": 1.0},
    }
    if overrides.get("privacy__noise") != "shared":
        tables["training"]["local_steps"] = 2
    return load_plan(tables, {key.replace("__", "."): value for key, value in overrides.items()})


class Federation:
    """A simulation whose packets are recorded, and can be dropped or changed on the way."""

    def __init__(self, path, plan=None, data=None, seed=1, test=None, **options):
        data = data or site_data()
        if test is None:
            test = blobs(300, features=next(iter(data.values()))[0].shape[1])
        self.simulation = Simulation(
            plan or small_plan(), seed=seed, data=data, test=test, **options
        )
        self.job, self.folder, self.scratch = self.simulation.job, RunFolder(path / "run"), path
        self.sites = {name: self.new_site(name) for name in data}
        self.received = []

    def new_site(self, name):
        """Called again, this restarts the site."""
        return self.simulation.site(name, self.scratch / "sites", self.folder)

    def run(self, carry=lambda site, request, packet, handle: handle(packet)):
        """`carry` returns the site's reply to a packet, or None for silence."""

        def handler(name):
            def handle(packet):
                request = wire.Request.FromString(packet.header)
                reply = carry(name, request, packet, self.sites[name].handle)
                if reply is not None:
                    self.received.append((name, request, reply))
                return reply

            return handle

        with closing(LocalLink({name: handler(name) for name in self.sites})) as link:
            link.set_speeds(self.simulation.speeds)
            return self.simulation.coordinator(self.folder).run(link)

    def model(self):
        return flat_model(self.folder.model, self.job.workload.learner.layout)

    def spends(self, site):
        return entries(self.folder.ledger(site), "spend")

    def attempts(self):
        return entries(self.folder.log, "attempt")


def entries(path, kind):
    lines = (json.loads(line) for line in path.read_text().splitlines())
    return [entry for entry in lines if entry["kind"] == kind]


def flat_model(path, layout):
    tensors = load_file(path)
    return np.concatenate([tensors[slot.name].ravel() for slot in layout])


def silence(site, step, round_number=1):
    """A `carry` under which one site misses one step of a round's first attempt."""

    def carry(name, request, packet, handle):
        now = name, request.WhichOneof("step"), request.round, request.attempt
        return None if now == (site, step, round_number, 1) else handle(packet)

    return carry


class SpyingNoise(LocalNoise):
    """Keeps each site's vector and weight before rounding. `change` may put in another vector."""

    def __init__(self, job, change=lambda turn, vector: vector):
        super().__init__(job.workload)
        self.change, self.sent, job.noise = change, [], self

    def contribution(self, work, spend, turn):
        sent, signals = super().contribution(work, spend, turn)
        self.vector_before = self.change(turn, sent.vector)
        return replace(sent, vector=self.vector_before.astype(np.float32)), signals

    def vector(self, work, spend, turn, attempt, weights):
        vector = super().vector(work, spend, turn, attempt, weights)
        update, weight = self.vector_before.astype(np.float64), spend.declared["weight"]
        self.sent.append(Sent(turn.round, update, weight, self.grid(attempt, turn.state)))
        return vector


Sent = namedtuple("Sent", "round update weight grid")


def first_payload(job):
    return job.workload.pack(job.workload.for_sites(job.workload.first_state()))
