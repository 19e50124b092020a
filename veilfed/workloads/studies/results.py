"""Reading the estimates out of a finished run that counted."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from veilfed.agreement.run_folder import RunFolder
from veilfed.agreement.terms import site_terms
from veilfed.errors import VeilfedError
from veilfed.workloads.studies.intervals import CONFIDENCE, Noise
from veilfed.workloads.studies.workload import FORMAT, tally_for

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def read_results(run: Path | str) -> dict[str, Any]:
    """The estimates in a run folder, the coordinator's or a site's. Reading costs no privacy.

    Each is a `value` with the `low` and `high` ends of its interval, or None where the noise
    leaves nothing to say.
    """
    folder = RunFolder(Path(run))
    agreement = folder.read_agreement()
    plan, sizes = agreement.plan, agreement.roster.sizes
    if not plan.counts:
        raise VeilfedError(
            f"{folder.path} holds a training run, not counts. To count, give a plan and --out."
        )
    tally = tally_for(plan)
    counts, sites = _read_counts(folder, tally.size, len(sizes))
    if folder.summary.is_file() and folder.read_summary().get("overflowed"):
        log.warning(
            "Some counts are too low, as they did not fit the sum: a site holds many times its "
            "declared size, or the noise is far larger than the sites."
        )
    # Every site samples at a rate of 1 under one cap, so all have the same terms.
    terms = site_terms(plan, sizes, next(iter(sizes)))
    noise = Noise(terms.train.noise_std * tally.sensitivity * math.sqrt(sites))
    return {
        "version": FORMAT_VERSION,
        "kind": "evaluation" if plan.evaluation else "statistics",
        "simulated": agreement.simulated,
        "unit": plan.unit,
        "sites": len(sizes),
        "sites_counted": sites,
        "epsilon": terms.guarantee,
        "delta": terms.delta if terms.private else None,
        "noise_deviation": noise.deviation,
        "confidence": CONFIDENCE,
        **tally.summarise(tally.split(counts), noise),
    }


def result_file(folder: RunFolder) -> Path:
    path = folder.find_model()
    if path is None:
        raise VeilfedError(
            f"{folder.path} has no {folder.model.name}. The run has not finished, or it was "
            "encrypted and only the sites' folders have the result."
        )
    return path


def _read_counts(folder: RunFolder, size: int, most_sites: int) -> tuple[np.ndarray, int]:
    path = result_file(folder)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if not FORMAT.items() <= (file.metadata() or {}).items():
                raise VeilfedError(f"{path} does not hold counts that this veilfed can read.")
            counts, sites = file.get_tensor("counts"), int(file.get_tensor("sites").item())
    except (safetensors.SafetensorError, ValueError, TypeError, OverflowError):
        counts, sites = np.zeros(0), -1
    if counts.shape != (size,) or not np.isfinite(counts).all() or not 0 <= sites <= most_sites:
        raise VeilfedError(f"{path} is damaged. Restore it from a backup.")
    if sites == 0:
        raise VeilfedError(
            f"The run in {folder.path} ended with no sum, as too many sites dropped out. "
            "Run it again; a higher `attempts` allows for such failures."
        )
    return counts, sites
