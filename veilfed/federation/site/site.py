"""A site: answers the coordinator's requests in their legal order, one packet in and one out."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from dp.gate import Gate
from dp.randomness import Randomness
from protocol import rounds_pb2 as wire
from protocol.keys import Identity
from protocol.link import Packet
from secure_agg.errors import Aborted, PeerError
from veilfed import SOFTWARE
from veilfed.agreement.entries import Consent, approved_terms, open_ledger
from veilfed.agreement.files import write_atomically
from veilfed.agreement.run_folder import RunFolder, result_digest
from veilfed.data.records import Records
from veilfed.federation.ancestry import digest_of
from veilfed.federation.job import Job
from veilfed.federation.protection import protection_for
from veilfed.federation.protection.base import Exchanges
from veilfed.federation.site.parts import Misfit, SiteParts
from veilfed.federation.site.round import play_round
from veilfed.federation.site.updates import updates_for
from veilfed.federation.steps import Message, Payload, Step
from veilfed.text import one_line
from veilfed.workloads.base import Outcome
from veilfed.workloads.memory import ChangedData, validation_coins
from veilfed.workloads.pacing import Unpaced


@dataclass
class _Underway:
    when: tuple[int, int]
    exchanges: Exchanges[None]
    steps_left: deque[Step]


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
        consent: Consent,
        on_finish: Callable[[Outcome], None],
        private: Path | None = None,
        pace: Callable[[int, int], float] = lambda round_number, attempt: 1.0,
        pacer: Unpaced | None = None,
    ) -> None:
        self.name = name = identity.name
        self._folder, self._on_finish = folder, on_finish
        protection, pacer, private = protection_for(job), pacer or Unpaced(), private or folder.path
        self.ledger = open_ledger(job.agreement, identity, folder, job.terms.site(name), consent)
        self.gate = gate = Gate(approved_terms(self.ledger), self.ledger)
        with pacer.working(0):
            digest = records.digest()
        self.can_release = True
        try:
            coins = validation_coins(private, digest, randomness.derive("coins"), gate.releases > 0)
        except ChangedData:
            # This release may read the same file otherwise. The site can then still get its model.
            if next(self.ledger.entries())["software"] == SOFTWARE:
                raise
            coins, self.can_release = randomness.derive("coins"), False
        work = job.workload.at_site(name, records, coins, randomness.derive("rows"), pacer)
        pacer.wait()
        end, self._steps = protection.site_end(job, identity), protection.steps
        self.parts = SiteParts(name, job, gate, work, end, pacer, private, randomness, pace)
        for entry in self.ledger.entries():
            self.parts.remember(entry)
        # Why this site can take no part, once a briefing has shown that.
        self.misfit: str | None = None
        self._updates = updates_for(self.parts)
        # The attempt that has its state, and the one whose keys wait for theirs.
        self._announced: _Underway | None = None
        self._opened: _Underway | None = None
        # The last request of the announced attempt, and the answer.
        self._last: tuple[object, tuple[Step, Message]] | None = None

    def handle(self, packet: Packet) -> Packet:
        """A request that breaks a rule ends the attempt, and is refused with the reason.

        Any other error is raised, so that its text, which may speak of records, stays here.
        """
        try:
            request = wire.Request.FromString(packet.header)
        except DecodeError:
            self._leave_round()
            return Packet(wire.Reply(refusal="The request is malformed.").SerializeToString())
        shown = self.ledger.check_shown(request.ledger_line)
        try:
            step, (content, payload) = self._answer(request, packet.payload)
            reply = wire.Reply(**{step.reply: content})
        except BaseException as error:
            self._opened = None
            # Bad keys for the next attempt must not cost the release that was made in this one.
            if request.WhichOneof("step") not in (Step.KEYS.request, Step.SHARES.request):
                self._leave_round()
            if not isinstance(error, PeerError | Aborted):
                raise
            self.misfit = str(error) if isinstance(error, Misfit) else self.misfit
            reply, payload = wire.Reply(refusal=one_line(str(error))), b""
        reply.ledger_lines.extend(self.ledger.lines_from(shown))
        return Packet(reply.SerializeToString(), payload)

    def _answer(self, request: wire.Request, payload: Payload) -> tuple[Step, Message]:
        asked, when = request.WhichOneof("step"), (request.round, request.attempt)
        message = Message(getattr(request, asked or "round"), payload)
        if asked == Step.SHARED_KEY.request:
            if self.gate.entered != (0, 0) or self.gate.closed:
                raise PeerError("A shared key is made only before round 1.")
            return Step.SHARED_KEY, self.parts.protection.make_key()
        if asked == Step.FINISH.request:
            self._leave_round()
            if not self.gate.closed:
                self._finish(request.round, message)
            return Step.FINISH, Message({})
        if asked == Step.CATCH_UP.request:
            return Step.CATCH_UP, Message({})
        if not self.can_release:
            raise PeerError(
                f"{self.name} can take part in no more rounds, and waits for the result."
            )
        if asked == Step.TRAIN.request:
            self._leave_round()
            self._updates.train(request.round, message)
            return Step.TRAIN, Message({})
        if asked == self._steps[0].request:
            exchanges = play_round(self.parts, self._updates, when, message.content)
            self._opened = _Underway(when, exchanges, deque(self._steps[1:]))
            return self._steps[0], next(exchanges)
        if asked == Step.SHARES.request or self.parts.job.agreement.simulated:
            return self._go_on(when, asked, message)
        # A coordinator that restarted asks its last question again. Nothing is computed twice.
        same = when, asked, message.content, digest_of(payload)
        if not (self._last and self._last[0] == same):
            self._last = None
            self._last = same, self._go_on(when, asked, message)
        return self._last[1]

    def _go_on(
        self, when: tuple[int, int], asked: str | None, message: Message
    ) -> tuple[Step, Message]:
        attempt = next((a for a in (self._announced, self._opened) if a and a.when == when), None)
        if attempt is None:
            raise PeerError(f"{self.name} is not in round {when[0]}, attempt {when[1]}.")
        step = attempt.steps_left.popleft()
        if asked != step.request:
            self._leave_round()
            raise PeerError(f"{self.name} was asked for a step that is unknown or out of order.")
        if step is Step.VECTOR:
            self._announced, self._opened = attempt, None
        reply = attempt.exchanges.send(message)
        if not attempt.steps_left:
            self._announced = None
        return step, reply

    def _leave_round(self) -> None:
        self._announced = self._opened = self._last = None

    def _finish(self, rounds: int, finish: Message) -> None:
        parts, briefing, workload = self.parts, finish.content.briefing, self.parts.job.workload
        rounds = min(rounds, workload.plan.rounds)
        state = workload.final(parts.read_state(briefing, finish.payload, rounds))
        memory, stream = parts.read_memory(briefing), parts.randomness.derive("own")
        personal = parts.work.personal_model(state, memory, 1, stream)
        parts.pacer.wait()
        self._on_finish(Outcome(rounds, state, personal))
        if key := parts.protection.digest_key:
            write_atomically(self._folder.model_key, key)
        self.gate.close(
            one_line(finish.content.reason),
            rounds=rounds,
            model=self._folder.file_digest(key),
            result=result_digest(workload.result(state), key),
            keyed=key is not None,
        )
