"""A small U-Net (Ronneberger et al., 2015). Few weights take up little noise."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (8, 16, 32)
NORM_GROUPS = 4


def _block(before: int, after: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, 3, stride, padding=1)
    return nn.Sequential(convolution, nn.GroupNorm(NORM_GROUPS, after), nn.ReLU())


class UNet(nn.Module):
    """Each width is one level, at half the side of the one before. Any size of image will do."""

    def __init__(self, channels: int, widths: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        widths = tuple(NORM_GROUPS * -(-width // NORM_GROUPS) for width in widths)
        self._channels = channels
        self.down = nn.ModuleList(_block(*pair, 2) for pair in pairwise((channels, *widths)))
        self.bottom = _block(widths[-1], widths[-1])
        self.up = nn.ModuleList(_block(a + b, b) for a, b in pairwise(reversed(widths)))
        # The image itself sharpens the edges, at a fraction of the work of a full-size level.
        self.last = nn.Conv2d(widths[0] + channels, outputs, 1)
        nn.init.zeros_(self.last.weight)

    def forward(self, images: Tensor) -> Tensor:
        levels = [images.reshape(len(images), self._channels, *images.shape[-2:])]
        for block in self.down:
            levels.append(block(levels[-1]))
        found = self.bottom(levels.pop())
        for block in (*self.up, self.last):
            beside = levels.pop()
            found = F.interpolate(found, beside.shape[2:], mode="bilinear")
            found = block(torch.cat([found, beside], 1))
        return found
