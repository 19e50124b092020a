import numpy as np
import pytest

from dp.randomness import Randomness
from tests.support.models import nearby, plan_for, random_records
from veilfed.data.augmentation import views_of
from veilfed.data.records import Records
from veilfed.errors import VeilfedError
from veilfed.models.learner import TorchLearner

ALL = ("flip", "flip_vertical", "rotate", "shift", "brightness")


def learner_with(views, shape=(2, 8, 8), augment=ALL, **training):
    plan = plan_for(shape, name="cnn" if len(shape) > 1 else "mlp")
    return TorchLearner(plan.with_values("training", augment=augment, views=views, **training), 0)


def shifts(image):
    padded = np.pad(image, [(0, 0)] * (image.ndim - 2) + [(1, 1)] * 2, "reflect")
    return [padded[..., top : top + 8, left : left + 8] for top in range(3) for left in range(3)]


@pytest.mark.parametrize("shape", [(8, 8), (2, 8, 8)])
@pytest.mark.parametrize(
    ("name", "versions"),
    [
        ("flip", lambda image: [image, image[..., ::-1]]),
        ("flip_vertical", lambda image: [image, image[..., ::-1, :]]),
        ("rotate", lambda image: [np.rot90(image, turn, (-2, -1)) for turn in range(4)]),
        ("shift", shifts),
    ],
)
def test_the_views_are_all_the_versions_of_their_own_record(shape, name, versions):
    records = random_records(shape, 3)
    before = records.inputs.copy()
    views = views_of(records, [name], 64, Randomness.seeded(0))
    for unit, image in enumerate(before):
        own = views.select_units(np.array([unit]))
        assert {view.tobytes() for view in own.inputs} == {v.tobytes() for v in versions(image)}
        assert list(own.targets) == [records.targets[unit]] * 64
    np.testing.assert_array_equal(records.inputs, before)


def test_a_view_is_the_same_whether_its_image_is_held_as_bytes_or_as_floats():
    learner, images = learner_with(2), np.arange(256, dtype=np.uint8).reshape(2, 2, 8, 8)
    first, second = (
        learner.gradient_sum(nearby(learner), Records(each, np.arange(2)), 1.0, 0)
        for each in (images, images / np.float32(255))
    )
    np.testing.assert_array_equal(first, second)


def test_a_large_draw_is_taken_in_parts_with_draws_of_their_own(monkeypatch):
    learner, twins = learner_with(1), random_records((2, 8, 8), 1).select_rows([0, 0])
    plain, records = learner_with(1, augment=()), random_records((2, 8, 8))
    people = Records(records.inputs, records.targets, np.array([0, 0, 0, 1, 2, 2]))
    whole = plain.gradient_sum(at := nearby(plain), people, 0.1, 0)
    monkeypatch.setattr("veilfed.models.learner.MOST_DRAWN_VALUES", 1)
    np.testing.assert_allclose(plain.gradient_sum(at, people, 0.1, 0), whole, atol=1e-6)
    assert 0 < np.linalg.norm(learner.gradient_sum(at, twins, 0.01, 0)) < 0.0199


@pytest.mark.parametrize("engine", ["tuned", "opacus"])
@pytest.mark.parametrize("persons", [None, np.array([0, 0, 0, 1, 2, 2])])
@pytest.mark.parametrize("views", [1, 4])
def test_all_views_of_a_unit_move_the_sum_by_the_clip_at_most(engine, persons, views):
    learner, rows, clip = learner_with(views, engine=engine), random_records((2, 8, 8)), 0.01
    records, at = Records(rows.inputs, rows.targets, persons), nearby(learner)
    whole = learner.gradient_sum(at, records, clip, 7)
    for unit in range(records.units):
        # A unit that is not finite adds nothing, and leaves the others their draws.
        inputs = records.inputs.copy()
        inputs[(np.arange(6) if persons is None else persons) == unit] = np.nan
        rest = learner.gradient_sum(at, Records(inputs, records.targets, persons), clip, 7)
        assert 0.99 * clip < np.linalg.norm(whole - rest) <= 1.0001 * clip
    assert not np.array_equal(whole, learner.gradient_sum(at, records, clip, 8))
    assert not learner.gradient_sum(at, records.select_rows(slice(0)), clip, 7).any()


@pytest.mark.parametrize(
    ("shape", "message"),
    [((5,), "takes images"), ((1, 8, 12), "takes square images"), ((8, 8, 3), "channels first")],
)
def test_what_cannot_be_augmented_is_named(shape, message):
    with pytest.raises(VeilfedError, match=message):
        learner_with(1, shape)
