"""Who adds the noise, and so what a site may do with its sums. One file a mode."""

from veilfed.federation.noise.base import Noise
from veilfed.federation.noise.local import LocalNoise
from veilfed.federation.noise.shared import SharedNoise
from veilfed.federation.noise.whole_site import WholeSiteLocalNoise, WholeSiteSharedNoise
from veilfed.workloads.base import Workload

_MODES = (LocalNoise, SharedNoise, WholeSiteLocalNoise, WholeSiteSharedNoise)


def noise_for(workload: Workload) -> Noise:
    return next(mode for mode in _MODES if mode.name == workload.terms.noise)(workload)
