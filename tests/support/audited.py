"""Finished runs for audits to read, made once, and ways to change their files."""

import json
import shutil
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from dp.ledger import Ledger
from dp.randomness import Randomness
from protocol.keys import Identity
from tests.support.federation import Federation, blobs, silence, small_plan
from veilfed.agreement.entries import Consent
from veilfed.agreement.run_folder import RunFolder
from veilfed.data.loading import load_records
from veilfed.deployment.approval import approve
from veilfed.deployment.home import Home
from veilfed.deployment.identity import keygen
from veilfed.deployment.rosters import agree, make_roster
from veilfed.federation.coordinator.coordinator import Coordinator
from veilfed.federation.job import job_for
from veilfed.federation.site.site import Site
from veilfed.simulation.local_link import LocalLink

MARKUP = "=SUM(1)</td><script>document.title='x'</script><img src=x>[bold red]x[/]"
SITES = ("north", "south", "west")
PLAN = small_plan(task__shape=[5])


def troubled_run(path):
    """Four rounds. s3 pays and drops out in round 1, and round 2 fails once after all have paid."""

    def carry(site, request, packet, handle):
        now = request.WhichOneof("step"), request.round, request.attempt
        if now == ("announce", 1, 1) and site == "s3":
            handle(packet)
            return None
        if site in ("s0", "s1"):
            return silence(site, "survivors", 2)(site, request, packet, handle)
        return handle(packet)

    federation = Federation(path, small_plan(rounds=4))
    federation.run(carry)
    return federation


@dataclass
class Deployment:
    """Three sites with homes and accounts, and a finished run. Packets travel in memory."""

    path: object
    digest: str

    def home(self, site):
        return Home.at(self.path / site)

    def run(self, site):
        return self.home(site).run(self.digest)

    @classmethod
    def make(cls, path):
        keygen("hub", budget=None, by="officer", home=path / "hub")
        for name in SITES:
            keygen(name, budget=10, by="officer", home=path / name)
        return cls(path, "").train("run")

    def propose(self, name, plan=PLAN):
        """A new roster's path, and its digest."""
        roster, cards = self.path / f"{name}.json", {self.home(site).card: 200 for site in SITES}
        return roster, make_roster(plan, coordinator=self.home("hub").card, sites=cards, out=roster)

    def train(self, out):
        """One more finished run, with the coordinator's folder in `out`."""
        roster, digest = self.propose(out)
        made = Deployment(self.path, digest)
        for name in SITES:
            approve(
                PLAN, roster, digest=digest, purpose=MARKUP, by="officer", home=self.path / name
            )
        job = job_for(agree(PLAN, roster))
        sites = {name: made._site(job, name) for name in SITES}
        with closing(LocalLink({name: site.handle for name, site in sites.items()})) as link:
            identity, folder = Identity.load(self.path / "hub"), RunFolder(self.path / out)
            Coordinator(job, identity, folder, Randomness.system()).run(link)
        for name, site in sites.items():
            account, copy = made.home(name).open_account(), made.home(name).last_spend_file(digest)
            account.mark_released(job.agreement.roster.nonce)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(site.ledger.lines_from(site.gate.last_spend["index"])[0])
            account.close(job.agreement.roster.nonce, "finished", site.gate.made())
        return made

    def copy(self, path):
        return Deployment(shutil.copytree(self.path, path / "copy"), self.digest)

    def _site(self, job, name):
        folder = self.run(name)
        return Site(
            job,
            self.home(name).identity,
            load_records(blobs(200), job.plan.task),
            folder,
            Randomness.system(),
            consent=Consent("officer", MARKUP),
            on_finish=lambda outcome: job.workload.save(outcome, folder),
        )


def plan_with_markup(path):
    """A plan whose column and label hold markup and a formula."""
    x, y = blobs(600, features=1)
    table = path / "records.csv"
    rows = np.column_stack([x, y])
    np.savetxt(table, rows, delimiter=",", header=f"{MARKUP},y{MARKUP}", comments="", fmt="%g")
    task = {"label": f"y{MARKUP}", "classes": [0, 1], "columns": {MARKUP: {"range": [-5, 5]}}}
    return {"rounds": 2, "task": task, "simulation": {"data": str(table)}}


def change_lines(path, change):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(change(lines)))


def sign_again(path, identity, change):
    """Rewrite a ledger as a site with its own key could: `change` edits the list of entries."""
    entries = [json.loads(line) for line in path.read_bytes().splitlines()]
    change(entries)
    path.unlink()
    ledger = Ledger(
        path, identity.sign, identity.card.verify, "test", name=entries[0]["ledger"], sync=False
    )
    own = {"version", "ledger", "index", "previous", "time", "software", "signature"}
    for entry in entries:
        ledger.append(**{key: value for key, value in entry.items() if key not in own})
