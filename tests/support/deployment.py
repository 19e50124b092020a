"""Deployments whose parties are threads of this process, joined by real TLS."""

import contextlib
import queue

import veilfed
from tests.support.network import PATIENCE, in_background
from tests.support.patients import patients, patients_task
from veilfed.deployment.loopback import COORDINATOR, Loopback

SIZES = {"a": 100, "b": 100, "c": 100, "d": 100}


def plan_with(**tables):
    return {
        "rounds": 3,
        "task": patients_task(),
        "model": {"name": "linear"},
        "training": {"local_steps": 1},
        **tables,
        "privacy": {"epsilon": 3.0, **tables.get("privacy", {})},
    }


class Deployment(Loopback):
    def __init__(self, folder, sizes=SIZES, **tables):
        super().__init__(folder, sizes, plan_with(**tables))
        for seed, site in enumerate(sizes):
            patients(sizes[site], seed).to_csv(self.data(site), index=False)
        self.address = "127.0.0.1:0"

    def coordinate(self, **options):
        """Returns once the coordinator listens."""
        listening = queue.Queue()
        options = {"out": self.run(COORDINATOR).path, "wait": PATIENCE, **options}
        running = in_background(
            lambda: veilfed.run_coordinator(
                self.plan,
                self.roster,
                listen=self.address,
                home=self.home(COORDINATOR).path,
                on_listening=listening.put,
                **options,
            )
        )
        running.add_done_callback(lambda _: listening.put(None))
        self.address = str(listening.get(timeout=PATIENCE) or running.result())
        return running

    def arguments(self, site, **options):
        defaults = {"data": self.data(site), "connect": self.address, "home": self.home(site).path}
        return {"plan": self.plan, "roster": self.roster, **defaults, **options}

    def join(self, site, **options):
        arguments = self.arguments(site, **{"wait": PATIENCE, **options})
        return in_background(lambda: veilfed.run_site(**arguments))

    def complete(self, **options):
        running = self.coordinate(**options)
        for site in [self.join(site) for site in self.sizes]:
            site.result(PATIENCE)
        return running.result(PATIENCE)

    def approve(self, site, **options):
        defaults = {"digest": self.digest, "purpose": "A test", "by": "officer"}
        arguments = {"plan": self.plan, "roster": self.roster, **defaults, **options}
        veilfed.approve(**arguments, home=self.home(site).path)

    def next_roster(self, plan=None):
        self.plan = plan or self.plan
        self.roster = self.folder / f"roster-{self.digest[:8]}.json"
        cards = {self.home(site).card: size for site, size in self.sizes.items()}
        hub = self.home(COORDINATOR).card
        self.digest = veilfed.make_roster(self.plan, coordinator=hub, sites=cards, out=self.roster)

    def history(self, site):
        return self.home(site).open_account().balance().history

    def status(self, site):
        return veilfed.status(self.home(site).path)


class Interruption(Exception):
    """Stands for a crash of the coordinator."""


def interrupt_after(round_number):
    def on_attempt(entry):
        if entry["round"] == round_number:
            raise Interruption

    return on_attempt


@contextlib.contextmanager
def unchanged(path):
    before = path.read_bytes()
    yield
    assert path.read_bytes() == before
