"""A Flower simulation as a plan. Comments name what each setting replaces.

python examples/from_flower.py OUT
"""

import sys

import numpy as np
from sklearn.datasets import make_classification

import veilfed

x, y = make_classification(7000, n_features=20, n_clusters_per_class=1, random_state=0)
*parts, held_out = np.array_split(np.arange(len(y)), 7)
# What each ClientApp would load. There is no client class, and no fit() to write.
sites = {f"clinic-{number}": (x[rows], y[rows]) for number, rows in enumerate(parts, 1)}

plan = {
    "rounds": 20,  # num_rounds
    "task": {"classes": 2},
    "training": {"local_epochs": 1},
    "aggregation": {
        "strategy": "fedprox",  # FedProx(proximal_mu=...)
        "options": {"mu": 0.05},
        "cohort": 4,  # fraction_fit, as a number of sites
        "min_sites": 3,  # SecAgg+'s reconstruction_threshold; masks and DP are on by default
    },
}

summary = veilfed.simulate(plan, sys.argv[1], data=sites, test=(x[held_out], y[held_out]), seed=1)

print(f"accuracy {summary['test']['accuracy']:.3f}")
