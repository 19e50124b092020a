"""The models that both sides of whole_job.py train."""

import step_models
from torch import nn


def cnn(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    return step_models.small_cnn()


def linear(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(input_shape[0], outputs))


MODELS = {"cnn": cnn, "linear": linear}
