"""A site: answers the coordinator's requests, one packet in and one packet out."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from dp.errors import BudgetError
from dp.gate import Gate, Spend
from dp.ledger import Entry, signed_entry
from dp.randomness import Randomness
from feddaaw.standing import Standing, update
from protocol import rounds_pb2 as wire
from protocol.keys import Identity
from protocol.link import Packet
from secure_agg.errors import Aborted, PeerError
from secure_agg.fixed_point import Grid
from secure_agg.site import SiteSum
from veilfed.agreement.files import write_atomically
from veilfed.agreement.run_folder import RunFolder, result_digest
from veilfed.agreement.site_ledger import Consent, approved_terms, open_ledger
from veilfed.agreement.terms import site_terms
from veilfed.data.records import Records
from veilfed.federation.job import Attempt, Job
from veilfed.federation.outcome import Outcome
from veilfed.federation.protection.encryption import Keyring
from veilfed.federation.sums import advance
from veilfed.federation.vectors import VectorFormat
from veilfed.federation.weights import Weights
from veilfed.text import one_line
from veilfed.workloads.memory import Memory, validation_coins
from veilfed.workloads.pacing import Unpaced
from veilfed.workloads.training.private_records import Holding
from veilfed.workloads.training.signals import read_signal, to_note
from veilfed.workloads.training.site_work import Computation, Turn
from veilfed.workloads.training.state import State, final_model, for_sites
from veilfed.workloads.training.strategies.learner import Learner

MAX_ATTEMPTS_A_ROUND = 10_000
# Other hardware moves a model's sketch by far less than this share, and other tensors by far more.
SKETCH_TOLERANCE = 0.1

Payload = bytes | memoryview
Answer = tuple[wire.Reply, Payload]


@dataclass
class _Open:
    """The attempt under way. Its secrets are in memory only."""

    attempt: Attempt
    state: State
    vectors: VectorFormat
    grid: Grid
    sum: SiteSum | None
    counted: tuple[int, int]
    notes: Mapping[str, bytes] = field(default_factory=dict)
    survivors: list[str] = field(default_factory=list)
    revealed: bool = False


class Site:
    """Made again on the same folders, it resumes.

    `folder` gets the ledger, and is for auditors. `private` gets what nobody else may see; only a
    simulation leaves it out.
    """

    def __init__(
        self,
        job: Job,
        identity: Identity,
        records: Records,
        folder: RunFolder,
        randomness: Randomness,
        *,
        approval: Consent,
        on_finish: Callable[[Outcome], None],
        private: Path | None = None,
        learner: Learner | None = None,
        pace: Callable[[int, int], float] = lambda round_number, attempt: 1.0,
        pacer: Unpaced | None = None,
    ) -> None:
        self.name = identity.name
        self._job, self._identity, self._folder = job, identity, folder
        self._randomness, self._on_finish, self._pace = randomness, on_finish, pace
        terms = site_terms(job.plan, job.sizes, self.name)
        self.ledger = open_ledger(job.agreement, identity, folder, terms, approval)
        self.gate = Gate(approved_terms(self.ledger), self.ledger)
        self._private = private or folder.path
        self._pacer = pacer = pacer or Unpaced()
        with pacer.working(0):
            digest = records.digest()
        spent, own = self.gate.releases > 0, learner or job.learner
        coins = validation_coins(self._private, digest, randomness.derive("coins"), spent)
        holding = Holding(job, self.name, records, own, coins, randomness.derive("rows"), pacer)
        pacer.wait()
        self._strategy = job.strategy_for(learner) if learner else job.strategy
        self._computation = Computation(job, self.name, holding, self._strategy)
        self._standing = Standing()
        for entry in self.ledger.entries():
            self._remember(entry)
        self._open: _Open | None = None
        # Why this site can take no part, once a briefing has shown that.
        self.misfit: str | None = None
        self._keyring: tuple[bytes, Keyring] | None = None

    def handle(self, packet: Packet) -> Packet:
        """A request that breaks a rule ends the attempt, and is refused with the reason.

        Any other error is raised, so that its text, which may speak of records, stays here.
        """
        try:
            request = wire.Request.FromString(packet.header)
        except DecodeError:
            self._open = None
            return Packet(wire.Reply(refusal="The request is malformed.").SerializeToString())
        self.ledger.check_shown(request.ledger_line)
        try:
            reply, payload = self._answer(request, packet.payload)
        except (PeerError, Aborted) as error:
            self._open = None
            reply, payload = wire.Reply(refusal=one_line(str(error))), b""
        shown = signed_entry(request.ledger_line, self._job.verifier(self.name))
        reply.ledger_lines.extend(self.ledger.lines_from(shown["index"] + 1 if shown else 0))
        return Packet(reply.SerializeToString(), payload)

    def _answer(self, request: wire.Request, payload: Payload) -> Answer:
        """One round, top to bottom."""
        step = request.WhichOneof("step")
        if step == "make_key":
            return self._make_key()
        if step == "finish":
            return self._finish(request, payload), b""
        if step == "announce":
            return self._enter(request, payload), b""
        now = self._open
        if now is None or (request.round, request.attempt) != (
            now.attempt.round,
            now.attempt.number,
        ):
            raise PeerError(
                f"{self.name} is not in round {request.round}, attempt {request.attempt}."
            )
        if step == "notes" and now.sum is None:
            return self._upload_unmasked(now, dict(request.notes.notes))
        if step == "key_list" and now.sum:
            shares = now.sum.share(request.key_list)
            now.notes = now.sum.notes
            return wire.Reply(shares=shares), b""
        if step == "inbox" and now.sum:
            now.sum.accept(request.inbox)
            masked = now.sum.mask(self._release(now))
            if self._keyring:
                return wire.Reply(upload={}), self._keyring[1].key.encrypt(masked, now.sum.session)
            return wire.Reply(upload={}), masked.data.cast("B")
        if step == "survivors" and now.sum:
            now.survivors = list(request.survivors.names)
            return wire.Reply(confirmation=now.sum.confirm(request.survivors)), b""
        if step == "confirmations" and now.sum:
            reveal = now.sum.reveal(request.confirmations)
            now.revealed = True
            self._open = now if self._job.encrypted else None
            return wire.Reply(reveal=reveal), b""
        if step == "apply" and now.revealed:
            return self._apply(now, request.apply, payload)
        raise PeerError(f"{self.name} was asked for a step that is unknown or out of order.")

    def _enter(self, request: wire.Request, payload: Payload) -> wire.Reply:
        """Check the announcement against the plan, record it, and only then send keys."""
        job, cohort, briefing = self._job, list(request.announce.cohort), request.announce.briefing
        self._open = None
        if not (
            1 <= request.round <= job.plan.rounds and 1 <= request.attempt <= MAX_ATTEMPTS_A_ROUND
        ):
            raise PeerError(f"The plan has no round {request.round}, attempt {request.attempt}.")
        if not job.quorum.min_sites <= len(cohort) <= job.quorum.cohort:
            raise PeerError(
                f"The cohort has {len(cohort)} sites, and the plan asks for "
                f"{job.quorum.min_sites} to {job.quorum.cohort}."
            )
        if self.name not in cohort or len(job.sizes.keys() & cohort) != len(cohort):
            raise PeerError(
                f"The cohort is not {self.name} and other, distinct sites of the roster."
            )
        state = self._read_state(briefing, payload, request.round - 1)
        attempt = job.attempt(request.round, request.attempt, cohort, payload)
        vectors = VectorFormat(job, attempt)
        grid = vectors.grid(state)
        try:
            self.gate.enter(attempt.round, attempt.number, **self._circumstances())
        except BudgetError as error:
            raise PeerError(str(error)) from None
        counted, note = (briefing.counted_round, briefing.counted_attempt), to_note(self._standing)
        self._open = now = _Open(attempt, state, vectors, grid, None, counted)
        if not job.masked:
            return wire.Reply(note=note)
        keys = Randomness.system().bytes
        now.sum = SiteSum(self.name, vectors.session(), self._identity.sign, job.verify, keys)
        return wire.Reply(keys=now.sum.advertise(note))

    def _release(self, now: _Open) -> np.ndarray:
        """Train and signal. Nothing is returned until the spend and the memory are on disk."""
        attempt, state = now.attempt, for_sites(now.state)
        weights = Weights(self._job, attempt, now.notes)
        memory = Memory.load(self._private)
        memory.settle(now.counted)
        randomness = self._randomness.derive(attempt.round, attempt.number)
        pace = self._pace(attempt.round, attempt.number)
        turn = Turn(
            attempt, state, now.vectors, now.grid, weights, self._standing, memory, randomness, pace
        )

        def compute(spend: Spend) -> np.ndarray:
            try:
                if self._strategy.personalises_each_round:
                    stream = randomness.derive("own")
                    self._computation.personal_model(state, memory, attempt.round, stream)
                return self._computation.run(spend, turn)
            finally:
                self._pacer.wait()  # before the ledger notes the time

        vector = self.gate.release(randomness, compute)
        self._remember(self.gate.last_spend)
        memory.save()
        if not self._job.encrypted:
            now.state = {}
        return vector

    def _upload_unmasked(self, now: _Open, notes: dict[str, bytes]) -> Answer:
        self._open = None
        now.notes = notes | {self.name: to_note(self._standing)}
        return wire.Reply(upload={}), self._release(now).data.cast("B")

    def _make_key(self) -> Answer:
        if not self._job.encrypted or self.gate.entered != (0, 0) or self.gate.closed:
            raise PeerError("A shared key is made only before round 1 of an encrypted run.")
        keyring = Keyring.generate(self._job, self._identity)
        snapshot, signed = keyring.snapshot(self._job.first_state(), 0)
        made = wire.SharedKey(sealed=keyring.seal_for_all(), snapshot=signed)
        return wire.Reply(shared_key=made), snapshot

    def _apply(self, now: _Open, apply: wire.Apply, total: Payload) -> Answer:
        """Decrypt the sum, apply it, and give the new state back encrypted."""
        assert self._keyring and now.sum
        self._open, keyring, job = None, self._keyring[1], self._job
        spends = {
            site: signed_entry(apply.spend_lines.get(site, b""), job.verifier(site)) or {}
            for site in now.survivors
        }
        summed = keyring.key.decrypt(total, now.sum.session, len(spends))
        state = advance(job, now.state, now.attempt, now.notes, spends, summed).state
        snapshot, signed = keyring.snapshot(state, now.attempt.round)
        return wire.Reply(snapshot=signed), snapshot

    def _finish(self, request: wire.Request, payload: Payload) -> wire.Reply:
        self._open = None
        if not self.gate.closed:
            briefing, rounds = request.finish.briefing, min(request.round, self._job.plan.rounds)
            state = self._read_state(briefing, payload, rounds)
            state = for_sites(state) | {"model": final_model(state)}
            personal = None
            if self._strategy.personal:
                memory = Memory.load(self._private)
                memory.settle((briefing.counted_round, briefing.counted_attempt))
                stream = self._randomness.derive("own")
                personal = self._computation.personal_model(state, memory, 1, stream)
                self._pacer.wait()
            self._on_finish(Outcome(rounds, state["model"], personal))
            key = self._keyring[1].digest_key if self._keyring else None
            if key:
                write_atomically(self._folder.model_key, key)
            self.gate.close(
                one_line(request.finish.reason),
                rounds=rounds,
                model=self._folder.model_digest(key),
                result=result_digest(state["model"], key),
                keyed=key is not None,
            )
        return wire.Reply(closed={})

    def _read_state(self, briefing: wire.Briefing, payload: Payload, rounds_done: int) -> State:
        own, given = self._job.sketch, list(briefing.sketch)
        most = SKETCH_TOLERANCE * math.hypot(*own)
        if given and not (len(given) == len(own) and math.dist(own, given) <= most):
            self.misfit = (
                f"The model of {self.name} computes something other than the coordinator's. Use "
                "the same versions of its libraries, or give its frozen tensors in model.weights."
            )
            raise PeerError(self.misfit)
        if not self._job.encrypted:
            # A view of a reused buffer could change after it was hashed.
            return self._job.site_state.unpack(bytes(payload))
        if self._keyring is None or self._keyring[0] != briefing.key.box:
            keyring = Keyring.unseal(self._job, self._identity, briefing.key)
            self._keyring = briefing.key.box, keyring
        return self._keyring[1].open(payload, briefing.snapshot, rounds_done)

    def _circumstances(self) -> dict[str, Any]:
        """What an entry tells beyond the attempt. Only the paper's rule asks for the load."""
        fields: dict[str, Any] = {"key": self._keyring[1].digest.hex()} if self._keyring else {}
        if self._job.weighting.uses_resources and not self._job.agreement.simulated:
            import psutil

            fields["cpu"] = min(1.0, psutil.getloadavg()[0] / (psutil.cpu_count() or 1))
            fields["memory"] = psutil.virtual_memory().percent / 100
        return fields

    def _remember(self, entry: Entry) -> None:
        if entry["kind"] == "spend" and "signals" in entry:
            self._standing = update(self._standing, read_signal(entry["signals"]))
