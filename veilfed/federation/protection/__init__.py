"""How a site's vector is hidden on its way into the sum. One file a mode."""

from veilfed.federation.job import Job
from veilfed.federation.protection.base import Protection
from veilfed.federation.protection.encryption import Encryption
from veilfed.federation.protection.masks import Masks
from veilfed.federation.protection.none import NoProtection

_MODES = (NoProtection, Masks, Encryption)


def protection_for(job: Job) -> Protection:
    return next(mode for mode in _MODES if mode.name == job.terms.protection)(job)
