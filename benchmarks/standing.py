"""A standing federation of real processes on loopback, for the two benchmarks of one."""

import socket
import time
from pathlib import Path

import numpy as np
import pandas as pd

import veilfed
from veilfed.deployment.loopback import ANALYST, COORDINATOR, LoopbackFederation
from veilfed.deployment.standing.analyst import Analyst

DATA = "patients"
COLUMNS = {
    "age": {"range": [18, 100]},
    "sex": {"categories": ["F", "M"]},
    "arm": {"categories": ["control", "treated"]},
    "days": {"range": [0, 2000]},
    "died": {"categories": [0, 1]},
}


def patients(rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    age, treated = rng.uniform(30, 90, rows), rng.random(rows) < 0.5
    lived = rng.exponential(1500 * np.exp(-0.03 * (age - 60) + 0.4 * treated))
    followed = rng.uniform(200, 2000, rows)
    return pd.DataFrame(
        {
            "age": age.round(1),
            "sex": rng.choice(["F", "M"], rows),
            "arm": np.where(treated, "treated", "control"),
            "days": np.minimum(lived, followed).round(),
            "died": (lived < followed).astype(int),
        }
    )


class Running(LoopbackFederation):
    """Every site has a rule for all that the analyst asks."""

    def __init__(
        self, folder: Path, sites: int, rows: int, budget: float, persons: bool = False
    ) -> None:
        super().__init__(folder, {f"site-{n + 1}": rows // sites for n in range(sites)}, budget)
        for seed, (site, size) in enumerate(self.sizes.items()):
            patients(size, seed).to_csv(self.data(site), index=persons, index_label="patient")
            by_person = {"id": "patient", "rows": round(1.2 * size), "test_share": 0.2}
            self.offer(site, DATA, **by_person if persons else {})
            self.allow(site, DATA, 3, 10_000)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.processes = {p: self.start(p, self.address) for p in (COORDINATOR, *self.sizes)}
        home = self.home(ANALYST).path
        self.analyst = self.enter_context(Analyst(self.address, self.roster, home=home))
        while not all(view.offers for view in self.analyst.sites(patience=60).values()):
            time.sleep(0.1)
        self.fed = veilfed.connect(
            self.address, roster=self.roster, data=DATA, columns=COLUMNS, home=home
        )
