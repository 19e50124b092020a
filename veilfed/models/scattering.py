"""Fixed image features: a two-layer wavelet scattering transform (Bruna and Mallat, 2013).

Under DP a linear model on such features beats a CNN trained from scratch (Tramer and Boneh,
2021). Nothing here is fitted to records, and each image's features depend on that image alone,
so they cost no privacy.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

ANGLES = 6
KERNEL = 5
WAVELET_WIDTH = 1.0
WAVELET_FREQUENCY = 1.3
# The deviation of an averaging window, as a share of the distance between windows.
WINDOW = 0.5
MOST_SIDE = 64
MOST_CELLS = 8
# Channels kept after whitening, and the rank from which weaker ones are no longer amplified.
CHANNELS = 36
WHITENED = 22
# Most of a channel's mean over the image is common to all images, and would use up the clip.
CENTRING = 0.9
# Colour differences are faint beside the whitened channels, and their edges fainter still.
TINT_GAIN, TINT_EDGE_GAIN = 25.0, 100.0
# Every record's features have this norm. With a clip of 1, only well-fitted records go unclipped.
NORM = 10.0
MADE_UP_IMAGES = 512
MADE_UP_SIDE = 32


class Scattering(nn.Module):
    """Images in [0, 1] of shape (channels, height, width), to `width` numbers each.

    Both scales use one small filter bank, on a pyramid: a fraction of the cost of large filters.
    """

    filters: Tensor
    mean: Tensor
    whitening: Tensor

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        self.shape = (channels, height, width)
        self.cells = tuple(min(math.ceil(side / 4), MOST_CELLS) for side in (height, width))
        colours = (channels - 1) * (1 + ANGLES)
        self.width = (CHANNELS + colours) * math.prod(self.cells)
        self.register_buffer("filters", _wavelets())
        mean, whitening = _whitening(self._scatter(_made_up_images(), (MOST_CELLS, MOST_CELLS)))
        self.register_buffer("mean", mean)
        self.register_buffer("whitening", whitening)

    def forward(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self.shape)
        if max(self.shape[1:]) > MOST_SIDE:
            images = _averaged(images, [min(side, MOST_SIDE) for side in self.shape[1:]])
        grey = images.mean(1, keepdim=True)
        maps = self.whitening @ (self._scatter(grey, self.cells) - self.mean)
        if self.shape[0] > 1:
            tints = _halved(images[:, 1:] - images[:, :-1])
            colour = torch.cat([TINT_GAIN * tints, TINT_EDGE_GAIN * self._edges(tints)], 1)
            maps = torch.cat([maps, _averaged(colour, self.cells).flatten(2)], 1)
        maps = maps - CENTRING * maps.mean(2, keepdim=True)
        return NORM * F.normalize(maps.flatten(1))

    def _scatter(self, grey: Tensor, cells: tuple[int, ...]) -> Tensor:
        """(images, channels, cells): brightness, edges at two scales, and edges of edges."""
        coarse = _halved(torch.cat([grey, self._edges(grey)], 1))
        maps = _averaged(torch.cat([coarse, self._edges(coarse)], 1), cells).flatten(2)
        # The root evens out strong and faint edges. Brightness may be negative in float images.
        return maps.abs().sqrt().copysign(maps)

    def _edges(self, maps: Tensor) -> Tensor:
        """The modulus of each channel's response to each wavelet."""
        single = F.pad(maps.flatten(0, 1)[:, None], [KERNEL // 2] * 4, mode="replicate")
        real, imaginary = F.conv2d(single, self.filters).square().chunk(2, 1)
        return (real + imaginary).sqrt().reshape(len(maps), -1, *maps.shape[2:])


def _wavelets() -> Tensor:
    """Morlet wavelets with zero mean: all real parts, then all imaginary parts."""
    offsets = torch.arange(KERNEL) - KERNEL // 2
    rows, columns = torch.meshgrid(offsets, offsets, indexing="ij")
    angles = (torch.arange(ANGLES) * math.pi / ANGLES)[:, None, None]
    along = columns * angles.cos() + rows * angles.sin()
    across = (rows * angles.cos() - columns * angles.sin()) * 4 / ANGLES
    envelope = torch.exp(-(along**2 + across**2) / (2 * WAVELET_WIDTH**2))
    envelope = envelope / envelope.sum((1, 2), keepdim=True)
    wave = torch.polar(torch.ones_like(along), WAVELET_FREQUENCY * along)
    wavelets = envelope * (wave - (envelope * wave).sum((1, 2), keepdim=True))
    return torch.cat([wavelets.real, wavelets.imag])[:, None]


def _windows(side: int, count: int, deviation: float, device: torch.device) -> Tensor:
    """(count, side): Gaussian windows, evenly spread."""
    centres = (torch.arange(count, device=device) + 0.5) * side / count - 0.5
    distances = torch.arange(side, device=device) - centres[:, None]
    weights = torch.exp(-((distances * count / side / deviation) ** 2) / 2)
    # Far tails would be denormal numbers, on which matrix products are many times slower.
    return F.normalize(F.threshold(weights, 1e-6, 0.0), p=1)


def _averaged(maps: Tensor, size: list[int] | tuple[int, ...], deviation: float = WINDOW) -> Tensor:
    for count in reversed(size):
        # Narrow products use kernels whose rounding depends on an image's place in the batch.
        windows = _windows(maps.shape[-1], count, deviation, maps.device)
        maps = (maps @ F.pad(windows, (0, 0, 0, -count % 16)).T)[..., :count].mT
    return maps


def _halved(maps: Tensor) -> Tensor:
    return _averaged(maps, [math.ceil(side / 2) for side in maps.shape[2:]], 0.4)


def _made_up_images() -> Tensor:
    """Bright blobs of several sizes on a dark ground."""
    # The legacy generator's stream is frozen, so every site makes the same images.
    shape = (MADE_UP_IMAGES, 1, MADE_UP_SIDE, MADE_UP_SIDE)
    noise = torch.from_numpy(np.random.RandomState(0).standard_normal(shape)).float()
    fields = torch.cat(
        [
            _averaged(part, shape[2:], blur)
            for part, blur in zip(noise.chunk(4), (1.5, 2, 3, 4), strict=True)
        ]
    )
    return torch.sigmoid(8 * (fields / fields.std((1, 2, 3), keepdim=True) - 0.7))


def _whitening(maps: Tensor) -> tuple[Tensor, Tensor]:
    """The channels' mean, and a projection that decorrelates them.

    Neighbouring wavelets respond alike to any image, so made-up ones show the correlation. DP
    noise is the same in every direction, and would drown the weak directions if they stayed weak.
    """
    samples = maps.transpose(0, 1).flatten(1).double()
    variances, axes = torch.linalg.eigh(samples.cov())
    variances, axes = variances.flip(0)[:CHANNELS], axes.flip(1)[:, :CHANNELS].T
    # An eigenvector's sign depends on the linear algebra library, and sites must agree on it.
    reference = torch.from_numpy(np.random.RandomState(1).standard_normal(len(samples)))
    scales = (axes @ reference).sign() * (variances + variances[WHITENED]).rsqrt()
    return samples.mean(1, keepdim=True).float(), (scales[:, None] * axes).float()
