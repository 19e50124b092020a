"""Without noise and with full batches, each algorithm is its paper's rule, written out plainly."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.federation import Federation, blobs, flat_model, small_plan

SIZES = {"s0": 20, "s1": 30, "s2": 50}
DATA = {name: blobs(size, seed=size, features=3) for name, size in SIZES.items()}
SHARES = {name: size / 100 for name, size in SIZES.items()}
ROUNDS, STEPS, RATE = 3, 2, 0.2
# The flat vector holds a 3 x 4 layer, a norm layer and a 4 x 2 layer, each with its bias.
NORM, HEAD = slice(16, 24), slice(24, 34)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 2))


START = nn.utils.parameters_to_vector(network().parameters()).detach().double().numpy()


def forward(w, x):
    hidden = torch.from_numpy(x).double() @ w[:12].view(4, 3).T + w[12:16]
    hidden = torch.tanh(nn.functional.layer_norm(hidden, (4,), w[16:20], w[20:24]))
    return hidden @ w[24:32].view(2, 4).T + w[32:]


def loss_and_gradient(w, site):
    w = torch.tensor(w, requires_grad=True)
    loss = nn.functional.cross_entropy(forward(w, DATA[site][0]), torch.from_numpy(DATA[site][1]))
    return loss.item(), torch.autograd.grad(loss, w)[0].numpy()


def grad(w, site):
    return loss_and_gradient(w, site)[1]


def sgd(w, site, steps=STEPS):
    for _ in range(steps):
        w = w - RATE * grad(w, site)
    return w


def mean(by_site):
    return sum(SHARES[site] * by_site(site) for site in SIZES)


def run(tmp_path, strategy, options=None, **overrides):
    settings = {
        "rounds": ROUNDS,
        "privacy__enabled": False,
        "privacy__validation_share": 0,
        "training__batch_size": 100,
        "training__local_steps": STEPS,
        "training__learning_rate": RATE,
        "aggregation__strategy": strategy,
        "aggregation__options": options or {},
    }
    federation = Federation(tmp_path, small_plan(**settings | overrides), DATA, model=network())
    federation.run()
    return federation


def personal(federation, site):
    path = federation.folder.site(site).personal_model(private=False)
    return flat_model(path, federation.job.workload.learner.layout)


def assert_same(actual, expected):
    assert np.abs(expected - START).max() > 0.01
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def fedavg_models():
    models = [START]
    for _ in range(ROUNDS):
        models.append(mean(lambda site: sgd(models[-1], site)))
    return models


def test_fedavg(tmp_path):
    assert_same(run(tmp_path, "fedavg").model(), fedavg_models()[-1])


def test_fedprox_with_partial_work(tmp_path):
    federation = run(
        tmp_path, "fedprox", {"mu": 0.7}, training__local_steps=4, simulation__stragglers=0.6
    )
    steps = {s: [e["releases"][0]["steps"] for e in federation.spends(s)] for s in SIZES}
    assert min(map(min, steps.values())) < max(map(max, steps.values())) == 4

    def local(w, site, count):
        v = w
        for _ in range(count):
            v = v - RATE * (grad(v, site) + 0.7 * (v - w))
        return v

    w = START
    for at in range(ROUNDS):
        w = sum(SHARES[site] * local(w, site, steps[site][at]) for site in SIZES)
    assert_same(federation.model(), w)


@pytest.mark.parametrize(
    "trouble", [{}, {"aggregation__cohort": 2}, {"simulation__stragglers": 0.3}]
)
def test_scaffold(tmp_path, trouble):
    federation = run(tmp_path, "scaffold", rounds=6, aggregation__protection="none", **trouble)
    if "simulation__stragglers" in trouble:
        # A straggler trains and misses the sum, so its control must stay as it was.
        handlers = {
            name: federation.simulation.handler(name, tmp_path / "late", federation.folder)
            for name in SIZES
        }
        federation.folder = type(federation.folder)(tmp_path / "late-run")
        federation.run(lambda site, request, packet, handle: handlers[site](packet))
    cohorts = [list(a["weights"]) for a in federation.attempts() if a["outcome"] == "done"]
    assert any(len(cohort) < 3 for cohort in cohorts) == bool(trouble)

    x, c, own = START, 0 * START, dict.fromkeys(SIZES, 0 * START)
    for cohort in cohorts:
        dx = dc = 0
        for site in cohort:
            y = x
            for _ in range(STEPS):
                y = y - RATE * (grad(y, site) - own[site] + c)
            new = own[site] - c + (x - y) / (STEPS * RATE)
            dx = dx + SHARES[site] * (y - x) / sum(SHARES[member] for member in cohort)
            dc = dc + SHARES[site] * (new - own[site])
            own[site] = new
        x, c = x + dx, c + dc
    assert_same(federation.model(), x)


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_fednova_with_unequal_steps(tmp_path, monkeypatch, momentum):
    monkeypatch.setattr("veilfed.plan.settings.TrainingPlan.steps_for", lambda _, size: size // 10)
    federation = run(tmp_path, "fednova", training__momentum=momentum)

    def normalised(w, site):
        v, velocity, steps = w, 0, SIZES[site] // 10
        for _ in range(steps):
            velocity = momentum * velocity + grad(v, site)
            v = v - RATE * velocity
        norm = (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)
        return np.append((v - w) / norm, norm)

    w = START
    for _ in range(ROUNDS):
        averaged = sum(SHARES[site] * normalised(w, site) for site in SIZES)
        w = w + averaged[-1] * averaged[:-1]
    assert_same(federation.model(), w)


@pytest.mark.parametrize("name", ["fedadam", "fedyogi"])
def test_adaptive_server_steps(tmp_path, name):
    options = {"server_learning_rate": 0.05, "beta1": 0.8, "beta2": 0.7, "tau": 0.01}
    w, m, v = START, 0, 0.01**2
    for _ in range(ROUNDS):
        delta = sum(SHARES[site] * sgd(w, site) for site in SIZES) - w
        m = 0.8 * m + 0.2 * delta
        adam, yogi = 0.7 * v + 0.3 * delta**2, v - 0.3 * delta**2 * np.sign(v - delta**2)
        v = adam if name == "fedadam" else yogi
        w = w + 0.05 * m / (np.sqrt(v) + 0.01)
    assert_same(run(tmp_path, name, options).model(), w)


def test_qfedavg(tmp_path):
    q, lipschitz, w = 2, 1 / RATE, START
    for _ in range(ROUNDS):
        deltas = h = 0
        for site in SIZES:
            loss, dw = loss_and_gradient(w, site)[0], lipschitz * (w - sgd(w, site))
            deltas = deltas + SHARES[site] * loss**q * dw
            h += SHARES[site] * (q * loss ** (q - 1) * (dw @ dw) + lipschitz * loss**q)
        w = w - deltas / h
    assert_same(run(tmp_path, "qfedavg", {"q": q}).model(), w)


@pytest.mark.parametrize(("name", "part"), [("fedper", HEAD), ("fedrep", HEAD), ("fedbn", NORM)])
def test_layers_that_stay_at_the_site(tmp_path, name, part):
    local = np.zeros(34, bool)
    local[part] = True
    shared, own = START, dict.fromkeys(SIZES, START)
    for _ in range(ROUNDS):
        for site in SIZES:
            w = np.where(local, own[site], shared)
            for mask in [local] * 3 + [~local] * STEPS if name == "fedrep" else [1] * STEPS:
                w = w - RATE * mask * grad(w, site)
            own[site] = w
        shared = np.where(local, START, mean(own.get))

    federation = run(tmp_path, name, {"head_steps": 3} if name == "fedrep" else {})
    assert_same(federation.model(), shared)
    assert_same(personal(federation, "s1"), np.where(local, own["s1"], shared))


def test_ditto(tmp_path):
    models, v = fedavg_models(), START
    for w in models:
        for _ in range(STEPS):
            v = v - RATE * (grad(v, "s1") + 0.4 * (v - w))
    federation = run(tmp_path, "ditto", {"pull": 0.4})
    assert_same(federation.model(), models[-1])
    assert_same(personal(federation, "s1"), v)


def test_fine_tuning(tmp_path):
    federation = run(tmp_path, "fine-tune", {"tuning_steps": 4})
    assert_same(personal(federation, "s2"), sgd(fedavg_models()[-1], "s2", 4))


def test_per_fedavg(tmp_path):
    def local(w, site):
        for _ in range(STEPS):
            w = w - RATE * grad(w - 0.3 * grad(w, site), site)
        return w

    w = START
    for _ in range(ROUNDS):
        w = sum(SHARES[site] * local(w, site) for site in SIZES)
    federation = run(tmp_path, "per-fedavg", {"alpha": 0.3, "tuning_steps": 1})
    assert_same(federation.model(), w)
    assert_same(personal(federation, "s0"), w - 0.3 * grad(w, "s0"))


def test_pfedme(tmp_path):
    def local(w, site):
        theta = w
        for _ in range(STEPS):
            for _ in range(3):
                theta = theta - 0.1 * (grad(theta, site) + 2 * (theta - w))
            w = w - RATE * 2 * (w - theta)
        return w

    w = START
    for _ in range(ROUNDS):
        w = (1 - 1.5) * w + 1.5 * sum(SHARES[site] * local(w, site) for site in SIZES)
    options = {"pull": 2, "inner_steps": 3, "inner_learning_rate": 0.1, "beta": 1.5}
    assert_same(run(tmp_path, "pfedme", options).model(), w)


def test_distillation(tmp_path):
    public = blobs(16, seed=7, features=3)[0]
    np.savez(tmp_path / "public.npz", x=public)

    def imitate(w, consensus):
        w = torch.tensor(w, requires_grad=True)
        adam = torch.optim.Adam([w], 0.01)
        for _ in range(4):
            adam.zero_grad()
            (
                nn.functional.huber_loss(forward(w, public), consensus, reduction="sum") / 16
            ).backward()
            adam.step()
        return w.detach().numpy()

    w, own, consensus = START, dict.fromkeys(SIZES, START), None
    for _ in range(ROUNDS):
        for site in SIZES:
            own[site] = sgd(own[site] if consensus is None else imitate(own[site], consensus), site)
        consensus = mean(lambda site: forward(torch.from_numpy(own[site]), public))
        w = imitate(w, consensus)

    options = {"public_steps": 4, "public_learning_rate": 0.01}
    path = str(tmp_path / "public.npz")
    federation = run(tmp_path, "distillation", options, aggregation__public_data=path)
    np.testing.assert_allclose(federation.model(), w, atol=1e-3)
    np.testing.assert_allclose(personal(federation, "s1"), imitate(own["s1"], consensus), atol=1e-3)
    assert np.abs(w - START).max() > 0.02
