import numpy as np
import pytest
import torch
from safetensors import safe_open

import veilfed
from tests.support.federation import blobs, entries, site_data, small_plan
from veilfed.audit.verification import audit_run
from veilfed.workloads.training.terms import STRATEGIES
from veilfed.workloads.training.workload import COMPRESSORS

TEST = blobs(400, seed=50)


def simulate(tmp_path, rounds=6, **overrides):
    np.savez(tmp_path / "public.npz", x=blobs(200, seed=60)[0])
    model = {"model__name": "mlp", "model__hidden": [8], "model__norm": True}
    plan = small_plan(rounds=rounds, **model | overrides).model_copy(update={"folder": tmp_path})
    data = site_data(sizes=(600, 600, 900))
    return veilfed.simulate(
        plan, tmp_path / "run", seed=3, data=data, test=dict.fromkeys(data, TEST)
    )


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_strategy_learns_under_dp_and_masks_and_passes_the_audit(tmp_path, name):
    public = {"aggregation__public_data": "public.npz"} if name == "distillation" else {}
    summary = simulate(tmp_path, aggregation__strategy=name, **public)

    learned = summary["personal_tests"] or summary["site_tests"]
    assert learned["worst"] > 0.85
    assert audit_run(tmp_path / "run").ok
    ledger = tmp_path / "run/ledgers/s0.jsonl"
    (approval,) = entries(ledger, "approval")
    steps = {"qfedavg": 3, "fedrep": 7, "per-fedavg": 4, "pfedme": 6}.get(name, 2)
    assert approval["terms"]["steps"] == steps
    assert {spend["releases"][0]["steps"] for spend in entries(ledger, "spend")} == {steps}


@pytest.mark.parametrize(
    ("compression", "bits"), [*((name, 32) for name in COMPRESSORS), ("none", 16), ("top-k", 8)]
)
def test_each_compressor_learns_under_dp_and_masks(tmp_path, compression, bits):
    summary = simulate(
        tmp_path,
        rounds=12,
        aggregation__compression=compression,
        aggregation__bits=bits,
        aggregation__keep=0.25,
        aggregation__rank=1,
        aggregation__sign_step=0.05,
    )
    assert summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("name", "file", "mark"),
    [
        ("ditto", "personal-NOT-FOR-SHARING.safetensors", "NOT FOR SHARING"),
        ("fedper", "personal.safetensors", "within the run's guarantee"),
    ],
)
def test_personal_models_say_whether_they_may_be_shared(tmp_path, name, file, mark):
    simulate(tmp_path, rounds=1, aggregation__strategy=name)
    with safe_open(tmp_path / "run/sites/s1" / file, "numpy") as saved:
        assert saved.metadata()["privacy"].startswith(mark)


def test_a_personal_model_without_noise_never_reaches_a_release(tmp_path):
    for name in ("ditto", "fedavg"):
        (tmp_path / name).mkdir()
        simulate(tmp_path / name, rounds=3, aggregation__strategy=name)
    models = {(tmp_path / n / "run/model.safetensors").read_bytes() for n in ("ditto", "fedavg")}
    assert len(models) == 1


def test_sites_may_have_models_of_their_own_under_distillation(tmp_path):
    summary = simulate(
        tmp_path,
        aggregation__strategy="distillation",
        aggregation__public_data="public.npz",
        site_models__s0={"name": "linear"},
    )
    assert summary["personal_tests"]["worst"] > 0.85
    with safe_open(tmp_path / "run/sites/s0/personal.safetensors", "numpy") as saved:
        assert len(saved.keys()) == 2


OWN = """
import veilfed

class Still(veilfed.Strategy):
    def apply(self, state, average):
        state["model"] = state["model"] * 0 + 7

class Greedy(veilfed.Strategy):
    def contribute(self, work):
        return veilfed.Contribution(work.descend(work.model, steps=work.steps + 1) - work.model)
"""


def test_a_strategy_from_the_users_own_module(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    simulate(tmp_path, rounds=1, aggregation__strategy="mine:Still")
    with safe_open(tmp_path / "run/model.safetensors", "numpy") as saved:
        assert (saved.get_tensor(saved.keys()[0]) == 7).all()
    (tmp_path / "mine.py").write_text("raise SystemExit('the audit ran this')")
    assert audit_run(tmp_path / "run").ok


@pytest.mark.parametrize("method", ["contribute", "apply"])
@pytest.mark.parametrize("unit", ["record", "site"])
def test_a_strategy_that_always_fails_stops_the_run_before_it_starts(tmp_path, unit, method):
    source = f"import veilfed\nclass Broken(veilfed.Strategy):\n def {method}(*_): 1 / 0"
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(veilfed.VeilfedError, match=r"made-up gradients.*mine.py, line 3"):
        simulate(tmp_path, aggregation__strategy="mine:Broken", privacy__unit=unit)
    assert not (tmp_path / "run").exists()


def test_a_strategy_cannot_take_more_steps_than_it_declared(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    with pytest.raises(veilfed.VeilfedError, match="more than the 2 private steps"):
        simulate(tmp_path, aggregation__strategy="mine:Greedy")


@pytest.mark.parametrize(
    ("name", "overrides", "reason"),
    [
        ("fedavgg", {}, "no strategy 'fedavgg'"),
        ("fedprox", {"aggregation__options": {"muu": 1}}, "Did you mean 'mu'"),
        ("scaffold", {"training__momentum": 0.9}, "plain SGD"),
        ("scaffold", {"aggregation__weights": "feddaaw"}, "fixed weights"),
        ("scaffold", {"aggregation__compression": "sign"}, "compression"),
        ("fednova", {"training__optimizer": "adam"}, "Adam"),
        ("fednova", {"privacy__unit": "site"}, "only the clipped vector"),
        ("qfedavg", {"aggregation__weights": "feddaaw"}, "the opposite"),
        ("fedper", {"privacy__unit": "site"}, "without noise"),
        ("fedper", {"aggregation__options": {"head_layers": 3}}, "more layers"),
        ("fedbn", {"model__norm": False}, "norm layers"),
        ("distillation", {}, "public records"),
        ("fedavg", {"site_models__s0": {"name": "linear"}}, "models of their own"),
        ("feddaaw", {"privacy__validation_share": 0}, "validation_share"),
    ],
)
def test_an_unsound_combination_is_refused_before_round_1(tmp_path, name, overrides, reason):
    with pytest.raises(veilfed.VeilfedError, match=reason):
        simulate(tmp_path, aggregation__strategy=name, **overrides)
    assert not (tmp_path / "run").exists()


def test_the_plan_states_the_steps_of_a_users_strategy(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    simulate(tmp_path, rounds=1, aggregation__strategy="mine:Greedy", aggregation__private_steps=3)
    (spend,) = entries(tmp_path / "run/ledgers/s0.jsonl", "spend")
    assert spend["releases"][0]["steps"] == 3


def test_a_record_that_the_model_fails_on_does_not_stop_personal_training(tmp_path):
    tokens = torch.arange(300).remainder(4)[:, None]
    tokens[:30] = 9
    records = torch.utils.data.TensorDataset(tokens, tokens[:, 0] % 2)
    model = torch.nn.Sequential(torch.nn.Embedding(4, 2), torch.nn.Flatten())
    plan = small_plan(privacy__unit="site", aggregation__strategy="ditto")
    summary = veilfed.simulate(plan, tmp_path / "run", seed=1, model=model, data=records)
    assert summary["status"] == "finished"
    assert summary["personal_tests"] is not None
