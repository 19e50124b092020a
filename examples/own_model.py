"""Train your own nn.Module on your own Dataset, across four simulated sites.

python examples/own_model.py OUT
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset

import veilfed


class Digits(Dataset):
    """The 8 x 8 digits that scikit-learn bundles (E. Alpaydin and C. Kaynak)."""

    def __init__(self) -> None:
        digits = load_digits()
        self.images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
        self.labels = digits.target

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index], self.labels[index]


torch.manual_seed(0)
# BatchNorm mixes records, so veilfed replaces it in its own copy, and says so.
model = nn.Sequential(
    nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(288, 10)
)
plan = {"task": {"classes": 10}, "privacy": {"epsilon": 8}, "simulation": {"sites": 4}}

summary = veilfed.simulate(plan, sys.argv[1], model=model, data=Digits(), seed=1)
trained = veilfed.load_model(sys.argv[1], model=model)

print(trained)
print(f"accuracy {summary['test']['accuracy']:.3f}")
