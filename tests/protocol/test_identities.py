import dataclasses
import datetime as dt
import json
import os

import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol import certificates
from protocol.addresses import Address, Proxy
from protocol.errors import ProtocolError
from protocol.keys import IDENTITY_FILE, Card, Identity, check_name
from protocol.roster import Roster

HUB, A, B = map(Identity.generate, ("hub", "a", "b"))
SIZES = {"a": 100, "b": 200}
ROSTER = Roster.create(HUB.card, [B.card, A.card], SIZES)


def test_a_signature_holds_for_one_signer_and_one_message():
    signature = A.sign(b"text")
    ROSTER.verify("a", b"text", signature)
    for name, text in ("a", b"other"), ("b", b"text"), ("nobody", b"text"):
        with pytest.raises(InvalidSignature):
            ROSTER.verify(name, text, signature)
    with pytest.raises(InvalidSignature):
        ROSTER.verify("a", b"text", b"")


def test_a_sealed_box_opens_for_one_party_in_one_context():
    box = A.card.seal(b"secret", b"run")
    assert A.unseal(box, b"run") == b"secret"
    for party, sent, context in [(B, box, b"run"), (A, box, b"other"), (A, box[:9], b"run")]:
        with pytest.raises(ProtocolError, match="sealed"):
            party.unseal(sent, context)


def test_saved_keys_are_never_overwritten(tmp_path):
    A.save(tmp_path)
    with pytest.raises(ProtocolError, match="already holds keys"):
        B.save(tmp_path)
    assert Identity.load(tmp_path).card == A.card


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX")
def test_keys_are_for_their_owner_only(tmp_path):
    A.save(tmp_path)
    assert (tmp_path / IDENTITY_FILE).stat().st_mode & 0o777 == 0o600
    (tmp_path / IDENTITY_FILE).chmod(0o644)
    with pytest.raises(ProtocolError, match="chmod 600"):
        Identity.load(tmp_path)


@pytest.mark.parametrize(
    "name", ["", "../a", "a/b", "a.", "-a", "NUL", "com1.x", "a\n", "é", "a" * 65]
)
def test_unsafe_names_are_refused(name):
    with pytest.raises(ProtocolError):
        check_name(name)


def test_the_longest_name_fits_a_card():
    card = Identity.generate("a" * 64).card
    assert Card.from_json(card.to_json()) == card


@pytest.mark.parametrize("part", ["name", "signing_key", "sealing_key", "certificate"])
def test_no_part_of_a_card_can_be_swapped(part):
    with pytest.raises(ProtocolError, match="was changed"):
        Card.from_dict(A.card.to_dict() | {part: B.card.to_dict()[part]})


def test_a_certificate_that_could_issue_others_is_refused(monkeypatch):
    usage = certificates.x509.KeyUsage(True, False, False, False, False, True, False, False, False)
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "_SIGNATURES_ONLY", usage)
        card = Identity.generate("issuer").card
    with pytest.raises(ProtocolError, match="did not make"):
        Card.from_json(card.to_json())


def test_a_certificate_from_the_future_blames_the_clock(monkeypatch):
    monkeypatch.setattr(certificates, "BACKDATING", dt.timedelta(days=-3))
    der = certificates.self_signed(ec.generate_private_key(ec.SECP256R1()), certificates.LIFETIME)
    with pytest.raises(ProtocolError, match="clock"):
        certificates.check_dates(der, "a")


def test_a_roster_survives_its_file_and_each_one_is_new():
    assert Roster.from_json(ROSTER.to_json()).digest == ROSTER.digest
    assert list(ROSTER.sites) == ["a", "b"]
    assert Roster.create(HUB.card, [A.card, B.card], SIZES).digest != ROSTER.digest
    assert Roster.from_json(ROSTER.to_json().replace(": 200", ": 201")).digest != ROSTER.digest


@pytest.mark.parametrize(
    ("cards", "sizes", "cause"),
    [
        ([A.card, A.card], {"a": 1}, "same name"),
        ([A.card, Identity.generate("A").card], {"a": 1, "A": 1}, "same name"),
        ([HUB.card], {"hub": 1}, "same name"),
        ([A.card], {"a": 0}, "declared size"),
        ([A.card], {}, "declared size"),
        ([A.card], SIZES, "not one of the sites"),
        ([], {}, "1 to 10,000 sites"),
    ],
)
def test_bad_rosters_are_refused(cards, sizes, cause):
    with pytest.raises(ProtocolError, match=cause):
        Roster.create(HUB.card, cards, sizes)


JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data(), JSON)
def test_a_damaged_roster_gives_a_named_error(data, junk):
    document = json.loads(ROSTER.to_json())
    place = data.draw(st.sampled_from([document, document["coordinator"], document["sites"][0]]))
    key = data.draw(st.sampled_from(sorted(place.keys() - {"size", "version"})))
    place[key] = [] if junk == place[key] else junk
    with pytest.raises(ProtocolError):
        Roster.from_json(json.dumps(document))


@pytest.mark.parametrize("text", ["fl.example.org:8443", "10.0.0.1:1", "[::1]:443"])
def test_addresses_read_back_as_written(text):
    assert str(Address.parse(text)) == text


@pytest.mark.parametrize(
    "text", ["", "host", ":1", "a:99999", "https://a:1", "u@a:1", "a b:1", "a..b:1"]
)
def test_bad_addresses_are_refused(text):
    with pytest.raises(ProtocolError, match="HOST:PORT"):
        Address.parse(text)


def test_a_bad_proxy_does_not_show_its_password():
    with pytest.raises(ProtocolError) as raised:
        Proxy.parse("socks://me:hunter2@proxy:1080")
    assert "hunter2" not in str(raised.value)


def test_a_sealing_key_of_low_order_is_refused():
    card = dataclasses.replace(A.card, sealing_key=bytes(32))
    card = dataclasses.replace(card, signature=A.sign(card._statement()))
    with pytest.raises(ProtocolError, match="damaged"):
        Card.from_json(card.to_json())


def test_a_nonce_has_one_spelling():
    spaced = f"{ROSTER.nonce[:2]} {ROSTER.nonce[2:]}"
    with pytest.raises(ProtocolError, match="damaged"):
        Roster.from_json(ROSTER.to_json().replace(ROSTER.nonce, spaced))
