import dataclasses
import datetime as dt
import queue
import socket
import ssl

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from grpc_health.v1 import health_pb2, health_pb2_grpc

from protocol import calls
from protocol.addresses import Address, Proxy
from protocol.certificates import to_pem
from protocol.client import Client
from protocol.dialing import Dialer
from protocol.errors import ProtocolError, Refused
from protocol.keys import Card, Identity
from protocol.link import Packet
from protocol.roster import Roster
from protocol.server import Server
from protocol.settings import withdrawal_statement
from tests.support.network import (
    ANY_PORT,
    PATIENCE,
    Network,
    eventually,
    free_address,
    in_background,
)


@pytest.fixture
def network():
    with Network() as network:
        network.listen()
        yield network


def refusal(dialer):
    with pytest.raises(Refused) as raised:
        Client(dialer).serve(lambda packet: packet)
    return str(raised.value)


def issued(issuer_name, issuer_key, subject):
    """An identity whose certificate someone else signed."""
    key, now = ec.generate_private_key(ec.SECP256R1()), dt.datetime.now(dt.UTC)
    day = dt.timedelta(days=1)
    builder = x509.CertificateBuilder(
        issuer_name, subject, key.public_key(), 1, now - day, now + day
    )
    der = builder.sign(issuer_key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)
    return Identity("b", Ed25519PrivateKey.generate(), X25519PrivateKey.generate(), key, der)


def test_a_stranger_is_refused_and_the_others_go_on(network):
    stranger = Dialer(Identity.generate("a"), network.settings, network.server.address)
    network.serve("a")
    assert "does not accept this party's certificate" in refusal(stranger)
    assert [site for site, _ in network.server.link.exchange({"a": Packet(b"")}, PATIENCE)] == ["a"]


def test_a_certificate_issued_by_a_member_does_not_pass_tls(network):
    member, victim = (
        x509.load_der_x509_certificate(network.identities[name].card.certificate) for name in "ab"
    )
    key = serialization.load_pem_private_key(network.identities["a"].tls_key_pem(), None)
    forged = issued(member.subject, key, victim.subject)
    dialer = Dialer(forged, network.settings, network.server.address)
    assert "does not accept this party's certificate" in refusal(dialer)
    with pytest.raises(ProtocolError, match="not a party's card"):
        Card.from_json(forged.card.to_json())


def test_the_certificate_alone_says_who_is_calling(network):
    network.identities["a"].name = "b"
    network.serve("a")
    assert network.server.link.wait_for(bool, PATIENCE) == {"a"}


def test_the_coordinators_keys_check_health_but_cannot_join(network):
    dialer = Dialer(network.coordinator, network.settings, network.server.address)
    assert dialer.is_healthy()
    assert "not that of a site" in refusal(dialer)
    network.server.close()
    assert not dialer.is_healthy()


@pytest.mark.parametrize("tls", [False, True])
def test_no_call_gets_in_without_a_client_certificate(network, tls):
    options = [
        ("grpc.enable_http_proxy", 0),
        ("grpc.ssl_target_name_override", "party.veilfed.invalid"),
    ]
    target = str(network.server.address)
    credentials = grpc.ssl_channel_credentials(to_pem(network.coordinator.card.certificate))
    channel = (
        grpc.secure_channel(target, credentials, options)
        if tls
        else grpc.insecure_channel(target, options)
    )
    with channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", PATIENCE)
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE


def test_the_hello_names_another_run(network):
    settings = dataclasses.replace(network.settings, run="cd" * 32)
    dialer = Dialer(network.identities["a"], settings, network.server.address)
    assert "the plan, the roster or a model" in refusal(dialer)
    with pytest.raises(Refused, match="the plan, the roster or a model"):
        dialer.check()


@pytest.mark.parametrize(("protocol", "older"), [(1, "site"), (99, "coordinator")])
def test_parties_agree_on_the_protocol_and_not_on_the_software(network, protocol, older):
    settings = dataclasses.replace(network.settings, software="2.0")
    Dialer(network.identities["a"], settings, network.server.address).check()
    hello = settings.hello()
    hello.protocol = protocol
    assert f"Upgrade the {older}." in network.settings.objection(hello)


def test_only_a_sites_own_signature_for_this_run_withdraws_it(network):
    dialer = network.dialer("a")
    for signer, run in ("b", network.settings.run), ("a", "cd" * 32):
        signature = network.identities[signer].sign(withdrawal_statement(run))
        with pytest.raises(Refused, match="not signed"):
            dialer._greet(network.settings.hello(check_only=True, withdrawal=signature))
    assert not network.server.link.withdrawals()
    dialer.withdraw()
    assert list(network.server.link.withdrawals()) == ["a"]


def test_a_check_leaves_the_running_site_alone(network):
    serving = network.serve("a")
    network.wait_for("a")
    network.dialer("a").check()
    network.server.close("done")
    assert serving.result(PATIENCE) == "done"


def test_another_coordinator_is_named(network):
    with Network() as other:
        assert "shows another certificate" in refusal(other.dialer("a", network.server.address))


def test_an_expired_certificate_is_named(network, caplog):
    expired = Identity.generate("old", lifetime=dt.timedelta(days=-1))
    roster = Roster.create(network.coordinator.card, [expired.card], {"old": 10})
    settings = dataclasses.replace(network.settings, roster=roster)
    with Server(network.coordinator, settings, ANY_PORT) as server:
        assert "certificate of old expired on" in refusal(Dialer(expired, settings, server.address))
    assert "old expired" in caplog.records[0].cause


def answering(network, answer):
    listener = network.enter_context(socket.create_server(("127.0.0.1", 0)))

    def accept():
        while True:
            in_background(answer, network.enter_context(listener.accept()[0]))

    in_background(accept)
    return Address(*listener.getsockname())


def test_tls_interception_is_named(network, tmp_path):
    name = x509.Name.from_rfc4514_string("CN=Inspecting Firewall")
    firewall = issued(name, ec.generate_private_key(ec.SECP256R1()), name)
    (tmp_path / "pem").write_bytes(firewall.tls_key_pem() + to_pem(firewall.card.certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "pem")
    address = answering(network, lambda peer: context.wrap_socket(peer, server_side=True).close())
    cause = refusal(network.dialer("a", address))
    assert "intercepting TLS" in cause
    assert "Inspecting Firewall" in cause


def test_another_kind_of_server_is_named(network):
    address = answering(network, lambda peer: peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n"))
    assert "is not a coordinator" in refusal(network.dialer("a", address))


def test_a_port_in_use_is_named(network):
    with pytest.raises(ProtocolError, match=r"Cannot listen on 127\.0\.0\.1:\d+: .*in use"):
        Server(network.coordinator, network.settings, network.server.address)


def test_a_connect_proxy_carries_the_stream(network, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    relay = network.relay(login="Basic bWU6cEBzcw==")
    network.serve("a", proxy=Proxy.parse(f"http://me:p%40ss@{relay.address}"))
    network.wait_for("a")
    assert relay.tunnels.get_nowait() == str(network.server.address)
    with pytest.raises(ProtocolError, match="407"):
        network.dialer("b", proxy=Proxy.parse(f"http://me:wrong@{relay.address}")).check()


def test_proxy_variables_are_ignored(network, monkeypatch):
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.setenv("grpc_proxy", f"http://{free_address()}")
    assert network.dialer("a").is_healthy()


def unfinished_check(network, channel):
    silence = queue.Queue()
    network.callback(silence.put, None)
    return channel.stream_unary("/grpc.health.v1.Health/Check").future(iter(silence.get, None))


def test_one_member_cannot_take_all_threads(network, monkeypatch):
    monkeypatch.setattr(calls, "REQUEST_SECONDS", PATIENCE)
    with network.dialer("a").channel() as channel:
        opened = [unfinished_check(network, channel) for _ in range(60)]
        eventually(lambda: sum(not call.done() for call in opened) <= calls.CALLS_A_PARTY)
        network.dialer("b").check()
    eventually(network.dialer("a").is_healthy)


def test_a_health_check_that_sends_nothing_is_ended(network, monkeypatch):
    monkeypatch.setattr(calls, "REQUEST_SECONDS", 0.01)
    with network.dialer("a").channel() as channel:
        call = unfinished_check(network, channel)
        assert eventually(call.done) and call.code() == grpc.StatusCode.CANCELLED


def test_health_can_be_watched(network):
    with network.dialer("a").channel() as channel:
        states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(states).status == health_pb2.HealthCheckResponse.SERVING
        in_background(network.server.close)
        assert next(states).status == health_pb2.HealthCheckResponse.NOT_SERVING
