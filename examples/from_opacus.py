"""An Opacus training loop as a federation. Comments name what each setting replaces.

python examples/from_opacus.py OUT
"""

import sys

import torch
from sklearn.datasets import make_classification
from torch import nn

import veilfed

x, y = make_classification(8000, n_features=20, n_clusters_per_class=1, random_state=0)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(20, 16), nn.Tanh(), nn.Linear(16, 2))

plan = {
    "rounds": 60,  # with shared noise, one round is one optimizer.step()
    "task": {"classes": 2},
    "training": {
        "batch_size": 128,  # the DataLoader's, here for each site
        "learning_rate": 0.3,  # torch.optim.SGD(lr=..., momentum=...)
        "momentum": 0.9,
    },
    "privacy": {
        "epsilon": 3,  # make_private_with_epsilon(target_epsilon=..., target_delta=...)
        "delta": 1e-5,
        "clip": 1,  # max_grad_norm
        "noise": "shared",  # the sites split one pooled run's noise between them
    },
    "simulation": {"sites": 4},
}
loss = nn.CrossEntropyLoss(reduction="none")  # one loss for each record

summary = veilfed.simulate(plan, sys.argv[1], model=model, loss=loss, data=(x, y), seed=1)

print(summary["sites"])  # get_epsilon(), for each site
print(f"accuracy {summary['test']['accuracy']:.3f}")
