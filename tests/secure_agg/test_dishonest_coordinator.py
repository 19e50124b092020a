"""Each test plays one lie of a coordinator's against honest sites, and meets one guard."""

import dataclasses
import hashlib

import numpy as np
import pytest

from secure_agg import masks, shamir
from secure_agg.errors import PeerError, SecureAggError
from secure_agg.messages_pb2 import Confirmations, Inbox, KeyList, Survivors
from secure_agg.session import Summand, seed_digest
from tests.support.masked_sum import STAGES, SUMMAND, Cohort, make_session, make_site, roster_key

SESSION = make_session(6, colluders=1)  # the threshold is 4


def sign_list(cohort, names, signers):
    survivors = Survivors(names=names)
    return {name: cohort.sites[name].confirm(survivors).signature for name in signers}


@pytest.mark.parametrize("field", ["mask_key", "box_key", "seed_digest", "note"])
@pytest.mark.parametrize(("owner", "refusal"), [("s1", "not signed"), ("s0", "other keys")])
def test_swapping_a_key(field, owner, refusal):
    cohort = Cohort(SESSION).play("keys")
    key_list = cohort.coordinator.key_list()
    setattr(key_list.keys[owner], field, make_site(owner, SESSION, seed=1).advertise().mask_key)
    with pytest.raises(PeerError, match=refusal):
        cohort.sites["s0"].share(key_list)


def test_inventing_a_site():
    cohort = Cohort(SESSION).play("keys")
    key_list = cohort.coordinator.key_list()
    outsider = key_list.keys["outsider"]
    outsider.CopyFrom(key_list.keys["s1"])
    outsider.signature = roster_key("outsider").sign(SESSION.keys_statement("outsider", outsider))
    with pytest.raises(PeerError, match="did not see take part"):
        cohort.sites["s0"].share(key_list)


@pytest.mark.parametrize(
    "change",
    [
        {"binding": b"round 0"},
        {"cohort": SESSION.cohort[::-1]},
        {"threshold": 5},
        {"colluders": 0},
    ],
    ids=["round", "cohort", "threshold", "colluders"],
)
def test_showing_one_site_another_session(change):
    sites = {name: make_site(name, SESSION) for name in SESSION.cohort}
    sites["s5"] = make_site("s5", dataclasses.replace(SESSION, **change))
    key_list = KeyList(keys={name: site.advertise() for name, site in sites.items()})
    for site in sites.values():
        with pytest.raises(PeerError, match="not signed for this sum"):
            site.share(key_list)


@pytest.mark.parametrize(
    "change", [{"binding": b"model 2"}, {"size": 10}, {"ring": np.uint8}], ids=str
)
def test_two_models_never_share_a_quorum(change):
    cohort, other = Cohort(SESSION).before("inputs"), dataclasses.replace(SUMMAND, **change)
    for name in SESSION.cohort[:3]:
        cohort.shown[name], cohort.vectors[name] = other, np.zeros(other.size, other.dtype)
    for name in SESSION.cohort:
        cohort.reply("inputs", name)
    signatures = sign_list(cohort, SESSION.cohort, SESSION.cohort)
    for site in cohort.sites.values():
        with pytest.raises(PeerError, match="did not sign"):
            site.reveal(Confirmations(signatures=signatures))


@pytest.mark.parametrize("shown", [b"model 1", b"model 2"])
def test_a_site_that_is_shown_a_model_of_its_own_stays_hidden(shown):
    """The others get a model with no gradient, so that the sum would be the update of s0."""
    cohort = Cohort(SESSION).before("inputs")
    cohort.shown["s0"] = dataclasses.replace(SUMMAND, binding=shown)
    for name in SESSION.cohort[1:]:
        cohort.vectors[name][:] = 0
    cohort.play("inputs").stops["s0"] = "confirmations"
    coordinator = cohort.play("confirmations").coordinator
    coordinator.confirmations()
    total, victim = cohort.play("reveals").coordinator.unmask(), cohort.sites["s0"]
    # The others have revealed the seed of s0, so the coordinator can redo its self mask.
    own = masks.self_mask(victim._seed, victim._context)
    masks.apply_masks(total, [masks.self_mask(victim._seed, coordinator._context), own.undone()])
    assert set(total == cohort.vectors["s0"]) == {shown == SUMMAND.binding}


def test_using_one_set_of_keys_for_a_second_model():
    cohort = Cohort(SESSION).before("inputs")
    cohort.sites["s0"].accept(cohort.coordinator.inbox("s0"), SUMMAND)
    with pytest.raises(PeerError, match="out of order"):
        cohort.sites["s0"].accept(cohort.coordinator.inbox("s0"), Summand(b"model 2", 9))


def test_showing_two_key_lists():
    cohort = Cohort(SESSION).play("keys")
    full, short = cohort.coordinator.key_list(), cohort.coordinator.key_list()
    del short.keys["s5"]
    cohort.sites["s0"].share(short)
    boxes = {name: cohort.sites[name].share(full).boxes["s0"] for name in ("s1", "s2", "s3")}
    with pytest.raises(PeerError, match="different key lists"):
        cohort.sites["s0"].accept(Inbox(boxes=boxes), SUMMAND)


def test_replaying_confirmations_from_an_old_round():
    old = Cohort(dataclasses.replace(SESSION, binding=b"round 0")).before("reveals")
    cohort = Cohort(SESSION).before("reveals")
    with pytest.raises(PeerError, match="did not sign"):
        cohort.sites["s0"].reveal(old.coordinator.confirmations())


def test_reflecting_a_box_to_its_sender():
    cohort = Cohort(SESSION).before("inputs")
    inbox = cohort.coordinator.inbox("s0")
    inbox.boxes["s1"] = cohort.coordinator.inbox("s1").boxes["s0"]
    with pytest.raises(PeerError, match="do not open"):
        cohort.sites["s0"].accept(inbox, SUMMAND)


def test_announcing_a_low_threshold():
    with pytest.raises(SecureAggError, match="not safe"):
        dataclasses.replace(SESSION, threshold=3)


def test_showing_too_few_keys():
    cohort = Cohort(SESSION).play("keys")
    keys = cohort.coordinator.key_list().keys
    with pytest.raises(PeerError, match="fewer than the threshold"):
        cohort.sites["s0"].share(KeyList(keys={name: keys[name] for name in ("s0", "s1", "s2")}))


def test_withholding_shares_so_that_a_site_masks_with_few():
    cohort = Cohort(SESSION).before("inputs")
    boxes = cohort.coordinator.inbox("s0").boxes
    with pytest.raises(PeerError, match="fewer than the threshold"):
        cohort.sites["s0"].accept(
            Inbox(boxes={name: boxes[name] for name in ("s1", "s2")}), SUMMAND
        )


@pytest.mark.parametrize(
    ("names", "refusal"),
    [
        (["s0", "s1", "s2"], "fewer than the threshold"),
        (["s0", "s1", "s1", "s1"], "twice"),
        (["s1", "s2", "s3", "s4"], "leaves out s0"),
    ],
    ids=["short", "padded", "without the site"],
)
def test_a_false_survivor_list(names, refusal):
    with pytest.raises(PeerError, match=refusal):
        sign_list(Cohort(SESSION).before("confirmations"), names, ["s0"])


def test_listing_a_survivor_with_which_the_site_did_not_mask():
    cohort = Cohort(SESSION).before("inputs")
    inbox = cohort.coordinator.inbox("s0")
    del inbox.boxes["s5"]
    cohort.sites["s0"].accept(inbox, SUMMAND)
    cohort.sites["s0"].mask(cohort.vectors["s0"])
    with pytest.raises(PeerError, match="did not see take part"):
        sign_list(cohort, SESSION.cohort, ["s0"])


@pytest.mark.parametrize("padding", ["none", "the other list's signatures"])
def test_showing_two_survivor_lists(padding):
    """One half is to give up the seed of s0, and the other half its mask key."""
    cohort = Cohort(SESSION).before("confirmations")
    alive = sign_list(cohort, SESSION.cohort, ["s0", "s1", "s2"])
    dead = sign_list(cohort, SESSION.cohort[1:], ["s3", "s4", "s5"])
    for own, extra in (alive, {"s3": dead["s3"]}), (dead, {"s1": alive["s1"]}):
        shown = Confirmations(signatures=own if padding == "none" else own | extra)
        for name in own:
            with pytest.raises(PeerError, match=r"Only 3 sites confirmed|did not sign"):
                cohort.sites[name].reveal(shown)


def test_filling_the_quorum_with_a_colluder_that_is_not_on_the_list():
    cohort = Cohort(SESSION).before("confirmations")
    signatures = sign_list(cohort, SESSION.cohort[:4], ["s0", "s1", "s2"])
    signatures["s5"] = roster_key("s5").sign(cohort.sites["s0"]._agreed)
    with pytest.raises(PeerError, match="not on it"):
        cohort.sites["s0"].reveal(Confirmations(signatures=signatures))


def test_calling_a_live_site_dead_leaves_its_upload_under_its_self_mask():
    cohort = Cohort(SESSION, {"s0": "inputs"}).before("inputs")
    upload = np.frombuffer(cohort.reply("inputs", "s0"), np.uint32).copy()
    cohort.play("inputs", "confirmations")
    keys = cohort.coordinator.key_list().keys
    reveals = [cohort.reply("reveals", name) for name in SESSION.cohort[1:5]]
    everything = shamir.combine([1, 2, 3, 4], [r.key_shares + r.seed_shares for r in reveals])
    secrets = [everything[i : i + 32] for i in range(0, len(everything), 32)]

    # The lie does give the coordinator every pairwise mask of s0, but not its seed.
    pairs = cohort.coordinator._missing_pair_masks("s0", secrets[0], list(SESSION.cohort[1:]))
    masks.apply_masks(upload, [mask.undone() for mask in pairs])
    assert not (upload == cohort.vectors["s0"]).any()
    assert keys["s0"].seed_digest not in map(seed_digest, secrets)
    victim = cohort.sites["s0"]
    masks.apply_masks(upload, [masks.self_mask(victim._seed, victim._context).undone()])
    np.testing.assert_array_equal(upload, cohort.vectors["s0"])


def test_an_honest_sum_reveals_no_mask_key():
    cohort = Cohort(SESSION).before("reveals")
    reveal = cohort.reply("reveals", "s0")
    assert (len(reveal.seed_shares), len(reveal.key_shares)) == (6 * 32, 0)


@pytest.mark.parametrize("stage", STAGES)
def test_asking_twice(stage):
    cohort = Cohort(SESSION).before(stage).play(stage)
    with pytest.raises(PeerError, match="out of order"):
        cohort.reply(stage, "s0")


def test_asking_for_a_second_vector_under_the_same_masks():
    cohort = Cohort(SESSION).before("confirmations")
    with pytest.raises(PeerError, match="out of order"):
        cohort.sites["s0"].mask(cohort.vectors["s0"])


def test_asking_for_a_vector_before_any_pairwise_mask_exists():
    cohort = Cohort(SESSION).before("inputs")
    with pytest.raises(PeerError, match="out of order"):
        cohort.sites["s0"].mask(cohort.vectors["s0"])


def test_trying_again_after_a_refusal():
    cohort = Cohort(SESSION).before("reveals")
    forged = {name: hashlib.sha512(name.encode()).digest() for name in SESSION.cohort}
    with pytest.raises(PeerError):
        cohort.sites["s0"].reveal(Confirmations(signatures=forged))
    with pytest.raises(PeerError, match="has left this sum"):
        cohort.reply("reveals", "s0")
