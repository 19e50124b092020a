import queue
import random
import threading
import time
import tracemalloc
from dataclasses import replace

import pytest

from protocol import frames, uploads
from protocol.client import Client
from protocol.errors import Refused, Unreachable
from protocol.frames import CHUNK_BYTES
from protocol.link import Packet
from protocol.switchboard import GRACES_FOR_A_QUORUM
from protocol.transport_pb2 import Frame, Start
from tests.support.network import PATIENCE, Network, eventually, free_address, in_background

MIB = 2**20
LARGE = random.Random(0).randbytes(5 * MIB + 3)  # over gRPC's default limit


@pytest.fixture
def network():
    with Network() as network:
        yield network


def ask(link, names, packet=Packet(b"ask"), timeout=PATIENCE):  # noqa: B008
    replies = link.exchange(dict.fromkeys(names, packet), timeout)
    return [(site, reply.header, bytes(reply.payload)) for site, reply in replies]


class Handler:
    """Gives a different reply each time, and can be held up."""

    def __init__(self, payload=b"", held=False):
        self.payload, self.calls = payload, 0
        self.entered, self.go = threading.Event(), threading.Event()
        if not held:
            self.go.set()

    def __call__(self, packet):
        self.calls += 1
        self.entered.set()
        assert self.go.wait(PATIENCE)
        return Packet(b"%d" % self.calls, self.payload)


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, len(LARGE)])
def test_packets_arrive_whole_in_both_directions(network, size):
    link = network.listen()
    for name in "abc":
        network.serve(name)
    replies = ask(link, "abc", Packet(b"head", LARGE[:size]))
    assert sorted(replies) == [(name, b"head", LARGE[:size]) for name in "abc"]


def test_a_site_may_start_first_and_learns_when_the_run_is_over(network, caplog):
    address = free_address()
    serving = network.serve("a", address=address)
    eventually(lambda: any("Nothing answers" in getattr(r, "cause", "") for r in caplog.records))
    assert ask(network.listen(address), "a") == [("a", b"ask", b"")]
    network.server.close("all done")
    assert serving.result(PATIENCE) == "all done"


def test_a_site_waits_for_a_restarted_coordinator(network):
    link = network.listen()
    network.serve("a", Handler())
    assert ask(link, "a") == [("a", b"1", b"")]
    network.server.close()
    assert ask(network.listen(network.server.address), "a") == [("a", b"2", b"")]


def test_a_site_gives_up_when_its_patience_ends(network):
    network.listen()
    serving = in_background(Client(network.dialer("a"), lambda: 0).serve, Handler())
    network.wait_for("a")
    network.server.close()
    with pytest.raises(Unreachable, match="Nothing answers"):
        serving.result(PATIENCE)


def test_a_cut_upload_is_sent_again_without_new_work(network):
    link = network.listen()
    relay, handler = network.relay(cut_after=2 * MIB), Handler(LARGE)
    network.serve("a", handler, relay.address)
    assert ask(link, "a") == [("a", b"1", LARGE)]
    assert handler.calls == 1
    assert relay.uploaded > len(LARGE) + 2 * MIB


def test_a_site_reconnects_while_it_works(network):
    link = network.listen()
    relay, handler = network.relay(), Handler(held=True)
    network.serve("a", handler, relay.address)
    asking = in_background(ask, link, "a")
    assert handler.entered.wait(PATIENCE)
    relay.cut()
    eventually(lambda: relay.connections > 1 and link.connected())
    handler.go.set()
    assert asking.result(PATIENCE) == [("a", b"1", b"")]


def test_a_frozen_upload_blocks_nobody(network):
    link = network.listen()
    relay, second = network.relay(stall_after=MIB), Handler(LARGE, held=True)
    network.serve("a", Handler(LARGE), relay.address)
    network.serve("b", second)
    in_background(lambda: relay.stalled.wait(PATIENCE) and second.go.set())
    replies = link.exchange(dict.fromkeys("ab", Packet(b"ask")), PATIENCE)
    site, reply = next(replies)
    assert (site, bytes(reply.payload)) == ("b", LARGE)
    replies.close()
    relay.cut()


def test_the_deadline_fires_in_silence_and_a_late_reply_is_dropped(network):
    link = network.listen()
    handler = Handler(held=True)
    network.serve("a", handler)
    network.wait_for("a")
    while not handler.entered.is_set():
        assert ask(link, "a", timeout=0.1) == []
    assert link.connected() == {"a"}
    assert link.wait_for(bool, 0) == set()  # it still owes a reply
    handler.go.set()
    network.wait_for("a")
    assert ask(link, "a") == [("a", b"2", b"")]


def test_an_absent_site_is_waited_for_only_briefly(network):
    assert ask(network.listen(grace=0.05), "a", timeout=float("inf")) == []


def test_a_site_that_the_exchange_needs_is_waited_for_longer(network):
    link = network.listen(grace=PATIENCE / GRACES_FOR_A_QUORUM)
    link._started -= PATIENCE / GRACES_FOR_A_QUORUM  # the brief wait is over
    network.serve("a")
    network.wait_for("a")
    requests = dict.fromkeys("ab", Packet(b"ask"))
    assert [site for site, _ in link.exchange(requests, PATIENCE, enough=1)] == ["a"]
    replies = link.exchange(requests, PATIENCE, enough=2)
    assert next(replies)[0] == "a" and link.missed() == {"b"}
    network.serve("b")
    assert next(replies)[0] == "b"


def test_a_restarted_site_is_not_asked_what_its_predecessor_was(network):
    link = network.listen()
    old, new, first = Handler(held=True), Handler(b"new"), Client(network.dialer("a"))
    in_background(first.serve, old)
    asking = in_background(ask, link, "a", Packet(b"ask"), float("inf"))
    assert old.entered.wait(PATIENCE)
    network.serve("a", new)
    first.stop()
    assert asking.result(PATIENCE) == []
    old.go.set()
    assert ask(link, "a") == [("a", b"1", b"new")]


def test_a_second_copy_of_a_site_gives_way_to_the_first(network):
    link = network.listen()
    first = network.serve("a", Handler(b"first"))
    network.wait_for("a")
    hasty = replace(
        network.settings, keepalive_seconds=0.1, least_ping_seconds=0.5, payload_limit=1
    )
    with pytest.raises(Refused, match="Another process is connected"):
        Client(replace(network.dialer("a"), settings=hasty)).serve(Handler())
    assert ask(link, "a") == [("a", b"1", b"first")] and not first.done()


def test_a_site_that_goes_silent_is_found_out():
    with Network(keepalive_seconds=0.1, least_ping_seconds=0.5, payload_limit=1000) as network:
        link = network.listen(grace=0.05)
        relay, handler = network.relay(), Handler(held=True)
        network.serve("a", handler, relay.address)
        network.wait_for("a")
        asking = in_background(ask, link, "a", Packet(b"ask"), float("inf"))
        assert handler.entered.wait(PATIENCE)
        relay.stall_after = 1
        assert asking.result(PATIENCE) == []
        handler.go.set()


def test_a_post_holds_up_no_exchange_with_others(network):
    link, slow = network.listen(), Handler(held=True)
    network.serve("a", slow)
    network.serve("b")
    link.post({"a": Packet(b"train"), "c": Packet(b"train")})
    assert slow.entered.wait(PATIENCE)
    assert ask(link, "b") == [("b", b"ask", b"")] and not link.arrivals(wait=False)
    network.dialer("c").withdraw()
    assert link.arrivals(wait=False) == [("c", None)]
    slow.go.set()
    assert eventually(lambda: link.arrivals(wait=True)) == [("a", b"1")]


def test_a_site_that_is_dismissed_goes_before_the_others(network):
    link = network.listen()
    first, second = network.serve("a"), network.serve("b")
    network.wait_for("a", "b")
    link.dismiss("a", "finished")
    assert first.result(PATIENCE) == "finished" and not second.done()


def raw_site(network, name, answer):
    """A site that sends whatever frames `answer` makes of each request's id."""
    dialer, outgoing = network.dialer(name), queue.Queue()
    channel = network.enter_context(dialer.channel())
    network.callback(outgoing.put, None)
    call = dialer.call(channel, network.settings.hello(process=b"raw"), iter(outgoing.get, None))

    def serve():
        for frame in call:
            if frame.HasField("start"):
                for reply in answer(frame.start.id):
                    outgoing.put(reply)

    return in_background(serve)


def test_a_duplicated_reply_counts_once(network):
    link = network.listen()
    raw_site(network, "a", lambda id: 2 * list(frames.split(id, Packet(id, LARGE[:MIB]))))
    first, second = ask(link, "a"), ask(link, "a")
    assert len(first) == len(second) == 1
    assert first[0][1] != second[0][1]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda id: [Frame(start=Start(id=id, payload_size=2**63))], "over the limit of 1,048,576"),
        (lambda id: [Frame(start=Start(id=id, payload_size=1, first_chunk=b"xx"))], "got 2"),
        (lambda id: [Frame(chunk=b"x")], "Expected the start"),
    ],
)
def test_bad_frames_cost_only_their_sender(answer, cause):
    with Network(payload_limit=MIB) as network:
        link = network.listen()
        bad = raw_site(network, "a", answer)
        network.serve("b")
        assert ask(link, "ab", timeout=float("inf")) == [("b", b"ask", b"")]
        assert cause in bad.exception(PATIENCE).details()


def test_an_error_in_the_handler_stays_at_the_site(network):
    def fail(packet):
        raise ValueError("row 7 holds a secret")

    link = network.listen(grace=0.05)
    serving = network.serve("a", fail)
    network.wait_for("a")
    assert ask(link, "a") == []
    assert isinstance(serving.exception(PATIENCE), ValueError)


def test_uploads_wait_on_disk_beyond_the_allowance(monkeypatch, tmp_path):
    monkeypatch.setattr(uploads, "MEMORY_ALLOWANCE_BYTES", MIB)
    names = [f"site{number}" for number in range(12)]
    payload = bytes(16 * MIB)
    with Network(names) as network:
        link = network.listen(upload_folder=tmp_path)
        for name in names:
            network.serve(name, Handler(payload))
        network.wait_for(*names)
        tracemalloc.start()
        replies = link.exchange(dict.fromkeys(names, Packet(b"ask")), PATIENCE)
        sizes = [len(reply.payload) for _, reply in replies]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert sizes == [len(payload)] * len(names)
    assert peak < 3 * len(payload)
    assert not list(tmp_path.iterdir())


def test_a_failing_upload_folder_is_the_coordinators_error(network, monkeypatch, tmp_path):
    monkeypatch.setattr(uploads, "MEMORY_ALLOWANCE_BYTES", 0)
    link = network.listen(upload_folder=tmp_path / "missing")
    network.serve("a", Handler(b"x"))
    with pytest.raises(FileNotFoundError):
        ask(link, "a")


def test_pings_go_on_through_quiet_work_and_evict_nobody():
    with Network(keepalive_seconds=0.1) as network:
        link = network.listen()
        relay, handler = network.relay(), Handler(held=True)
        network.serve("a", handler, relay.address)
        asking = in_background(ask, link, "a")
        assert handler.entered.wait(PATIENCE)
        for _ in range(8):  # gRPC's defaults allow two
            before = relay.uploaded
            eventually(lambda before=before: relay.uploaded > before)
            time.sleep(0.05)
        handler.go.set()
        assert asking.result(PATIENCE) == [("a", b"1", b"")]
        assert relay.connections == 1
