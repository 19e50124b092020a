import numpy as np
import pandas as pd
import pytest

from dp.randomness import Randomness
from veilfed.errors import VeilfedError
from veilfed.plan.loading import load_plan
from veilfed.simulation.partitions import split_sites

COUNT = 2000
# Each record's first value is its own number.
X = np.arange(COUNT, dtype=np.float32)[:, None, None] + np.array([[0, 0.25], [0.5, 0]])
Y = np.arange(COUNT) % 5


def split(seed=0, data=(X, Y), test=None, task=None, tables=None, **simulation):
    plan = load_plan({"task": task or {"classes": 5}, "simulation": simulation} | (tables or {}))
    return split_sites(plan, Randomness.seeded(seed), data, test)


def numbers(records):
    return records.inputs[:, 0, 0].astype(int).tolist()


def digests(data):
    return [records.digest() for records in [*data.sites.values(), data.test]]


def class_shares(parts):
    return np.array([np.bincount(part.targets, minlength=5) / len(part) for part in parts.values()])


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "quantity", "features"])
@pytest.mark.parametrize(("sites", "alpha"), [(4, 0.5), (200, 0.001)])
def test_every_record_is_used_once_and_no_site_is_empty(kind, sites, alpha):
    data = split(sites=sites, partition={"kind": kind, "alpha": alpha})
    held = [number for records in data.sites.values() for number in numbers(records)]
    assert sorted(held + numbers(data.test)) == list(range(COUNT))
    assert (len(data.sites), len(data.test), data.task.shape) == (sites, COUNT / 5, (2, 2))
    assert min(map(len, data.sites.values())) >= 8
    assert sum(map(len, data.site_tests.values())) == len(data.test)


def test_each_kind_skews_what_it_says():
    def spreads(kind):
        sites = split(sites=8, partition=kind).sites
        means = [np.mean(numbers(records)) for records in sites.values()]
        sizes = list(map(len, sites.values()))
        return class_shares(sites).std(), np.std(sizes), np.std(means)

    even, labels, sizes, features = map(spreads, ["iid", "dirichlet", "quantity", "features"])
    assert even[1] == 0
    assert labels[0] > 3 * even[0]
    assert sizes[1] > 100
    assert features[2] > 3 * even[2]


def test_given_shares_hold_under_label_skew_and_site_tests_are_alike():
    data = split(partition={"kind": "dirichlet", "alpha": 0.2, "shares": [40, 30, 20, 10]})
    np.testing.assert_allclose(list(map(len, data.sites.values())), [640, 480, 320, 160], atol=4)
    assert class_shares(data.sites).std() > 0.15
    np.testing.assert_allclose(class_shares(data.site_tests), class_shares(data.sites), atol=0.12)


def test_a_split_follows_the_seed_and_not_the_method():
    other = {"rounds": 3, "privacy": {"enabled": False}, "aggregation": {"strategy": "fedavg"}}
    first = digests(split(partition="dirichlet"))
    assert first == digests(split(partition="dirichlet", tables=other, dropouts=0.5))
    assert not set(first) & set(digests(split(1, partition="dirichlet")))


def test_validation_comes_from_the_training_records_and_no_test_is_read(tmp_path):
    tuning, final = split(validation=0.25), split()
    trained = {number for records in tuning.sites.values() for number in numbers(records)}
    assert len(tuning.test) == 400
    assert not (trained | set(numbers(tuning.test))) & set(numbers(final.test))
    assert not trained & set(numbers(tuning.test))
    assert len(split(validation=0.25, test=tmp_path / "absent.npz").test) == 500


def test_a_person_stays_in_one_place():
    data = split(data=(X, Y, np.arange(COUNT) // 4), task={"classes": 5, "id": "person"})
    persons = [{n // 4 for n in numbers(part)} for part in [*data.sites.values(), data.test]]
    assert sum(map(len, persons)) == COUNT / 4


@pytest.mark.parametrize(
    ("kind", "inputs", "targets"),
    [
        ("shifted_labels", lambda x: x, lambda y: (y + 1) % 5),
        ("transposed", lambda x: x.swapaxes(1, 2), lambda y: y),
        ("inverted", lambda x: -x, lambda y: y),
        ("offset", lambda x: x + 1, lambda y: y),
    ],
)
def test_only_the_first_sites_are_altered(kind, inputs, targets):
    clean, altered = split(), split(altered={"kind": kind, "sites": 1})
    assert digests(altered)[1:] == digests(clean)[1:]
    for part in ("sites", "site_tests"):
        before, after = (getattr(data, part)["site-1"] for data in (clean, altered))
        assert np.array_equal(after.inputs, inputs(before.inputs))
        assert np.array_equal(after.targets, targets(before.targets))


@pytest.mark.parametrize(("share", "kept"), [(1.0, 0.2), (0.5, 0.6)])
def test_random_labels_spoil_training_but_not_the_sites_test(share, kept):
    clean, noisy = split(), split(altered={"kind": "random_labels", "sites": 1, "share": share})
    same = clean.sites["site-1"].targets == noisy.sites["site-1"].targets
    assert same.mean() == pytest.approx(kept, abs=0.07)
    assert noisy.site_tests["site-1"].digest() == clean.site_tests["site-1"].digest()


def test_a_column_names_the_sites():
    frame = pd.DataFrame(
        {"at": ["St Mary", "../north", "st mary"] * 50, "x": [1, 2, 1] * 50, "y": 0}
    )
    task = {"label": "y", "classes": 2, "columns": {"x": {"range": [-2, 2]}}}
    data = split(data=frame, task=task, partition={"kind": "column", "column": "at"})
    for parts in (data.sites, data.site_tests):
        found = {name.lower(): set(records.inputs[:, 0]) for name, records in parts.items()}
        assert found == {"north": {2}, "st-mary": {1}}


def test_one_file_a_site(tmp_path):
    paths = [tmp_path / "north.npz", tmp_path / "south.npz"]
    for path, rows in zip(paths, (slice(100), slice(100, 150)), strict=True):
        np.savez(path, x=X[rows], y=Y[rows])
    data = split(data=paths)
    assert {name: len(records) for name, records in data.sites.items()} == {
        "north": 80,
        "south": 40,
    }
    assert min(numbers(data.site_tests["south"])) >= 100
    assert list(map(len, split(data=paths, test=(X, Y)).sites.values())) == [100, 50]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": None}, "names no data"),
        ({"sites": 1700}, "cannot fill 1700 sites"),
        ({"altered": {"kind": "offset", "sites": 5}}, "only 4 sites"),
        ({"data": [(X, Y)] * 2, "test": [(X, Y)] * 3}, "2 data files and 3 test files"),
        ({"data": [(X, Y)] * 2, "partition": "dirichlet"}, "Remove simulation.partition"),
        ({"test": (X[:, 0], Y)}, "records of shape"),
        ({"sites": 3, "partition": {"shares": [1, 1]}}, "lists 2 shares"),
    ],
)
def test_an_impossible_split_says_why(arguments, message):
    with pytest.raises(VeilfedError, match=message):
        split(**arguments)


def test_a_sites_name_loses_its_accents_but_not_its_letters():
    assert list(split(data={"Zürich Süd": (X, Y), "Liège": (X, Y)}).sites) == [
        "Zurich-Sud",
        "Liege",
    ]


def test_a_source_too_small_to_hold_out_from_is_named():
    with pytest.raises(VeilfedError, match="Data source 2: one record"):
        split(data=[(X, Y), (X[:1], Y[:1])])
