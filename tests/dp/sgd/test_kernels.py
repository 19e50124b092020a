"""oneDNN's kernels, held to torch's own."""

import pytest
import torch

from dp.sgd import kernels


@pytest.mark.parametrize("kind", ["strided", "number", "one", "row"])
def test_a_large_frozen_layer_takes_any_bias_that_torch_does(kind):
    weight, rows, two = (
        torch.nn.Parameter(torch.randn(300, 300)),
        torch.randn(5, 300),
        torch.randn(300, 2),
    )
    bias = {"strided": two[:, 0], "number": two[0, 0], "one": two[0, :1], "row": two.T[:1]}[kind]
    with torch.no_grad(), kernels.AlignedLinear():
        found = torch.nn.functional.linear(rows, weight, bias)
    torch.testing.assert_close(found, rows @ weight.T + bias, atol=1e-3, rtol=1e-4)
