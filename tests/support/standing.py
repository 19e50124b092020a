"""A standing federation whose parties are threads of this process, joined by real TLS."""

import queue
import threading

import veilfed
from tests.support.network import PATIENCE, eventually, in_background
from tests.support.patients import patients, patients_task
from veilfed.deployment.loopback import ANALYST, COORDINATOR, LoopbackFederation
from veilfed.deployment.standing.analyst import Analyst
from veilfed.deployment.standing.inbox import waiting

DATA = "patients"
COLUMNS = patients_task()["columns"] | {"ill": {"categories": ["no", "yes"]}}
TRAINING = {"rounds": 6, "task": patients_task(), "model": {"name": "additive"}}


def question(epsilon=1, **tables):
    study = {"name": "crosstab", "row": "smoker", "column": "ill"}
    privacy = {"epsilon": epsilon, **tables.pop("privacy", {})}
    return {"task": {"columns": COLUMNS}, "study": study, "privacy": privacy, **tables}


class Standing(LoopbackFederation):
    def __init__(self, folder, sites="abcd", rows=900, budget=1000, **offer):
        super().__init__(folder, dict.fromkeys(sites, rows // 3 if "id" in offer else rows), budget)
        self.address, self._serving, self._offer = "127.0.0.1:0", {}, offer
        self.tables = {site: patients(rows, seed) for seed, site in enumerate(sites)}
        for site in sites:
            self.add_data(site)
        self.callback(lambda: self.stop(*self._serving))

    def add_data(self, site):
        self.tables[site].to_csv(self.data(site), index=False)
        self.offer(site, DATA, **{"columns": list(COLUMNS)} | self._offer)

    def allow_all(self, epsilon=8, total=1000, **limits):
        for site in self.sizes:
            self.allow(site, DATA, epsilon, total, **limits)

    def serve(self, *parties, **options):
        """By default, everybody. It returns when the sites have told what they offer."""
        for party in (parties := parties or (COORDINATOR, *self.sizes)):
            stop, listening = threading.Event(), queue.Queue()
            common = {"home": self.home(party).path, "stop": stop, **options}
            if party == COORDINATOR:
                common |= {"out": self.out, "listen": self.address, "on_listening": listening.put}
                running = in_background(lambda c=common: veilfed.serve_federation(self.roster, **c))
                running.add_done_callback(lambda _, heard=listening: heard.put(None))
                self.address = str(listening.get(timeout=PATIENCE) or running.result())
            else:
                common["connect"] = self.address
                running = in_background(lambda c=common: veilfed.serve_site(self.roster, **c))
            self._serving[party] = stop, running
        if not hasattr(self, "analyst"):
            self.analyst = self.enter_context(self.as_analyst(ANALYST))
        sites = [party for party in parties if party != COORDINATOR]
        eventually(lambda: all(self._is_there(site) for site in sites))
        return self

    def _is_there(self, site):
        assert not self._serving[site][1].done(), self._serving[site][1].result()
        view = self.analyst.sites().get(site)
        return view and view.connected and view.offers

    def stop(self, *parties):
        stopping = [self._serving.pop(party) for party in parties]
        for stop, _ in stopping:
            stop.set()
        for _, running in stopping:
            running.result(PATIENCE)

    def as_analyst(self, name):
        return Analyst(self.address, self.roster, home=self.home(name).path)

    def connect(self, columns=COLUMNS, data=DATA, **options):
        home = self.home(ANALYST).path
        return veilfed.connect(
            self.address, roster=self.roster, data=data, columns=columns, home=home, **options
        )

    def request(self, plan, data=DATA, sites=(), **fields):
        fields = {"purpose": "A test", "ask": False, "gather": None} | fields
        return self.analyst.request(veilfed.load_plan(plan), data, sites, **fields)

    def submit(self, plan, **fields):
        return self.analyst.submit(*self.request(plan, **fields))

    def ended(self, view):
        return eventually(lambda: not (now := self.analyst.run(view.id)).is_open and now)

    def pending(self, view, *sites):
        """Returns each site's reason."""

        def reasons():
            answers = self.analyst.run(view.id).answers
            found = [answers[site] for site in sites or answers]
            return all(a and a.state == "pending" for a in found) and [a.reason for a in found]

        return eventually(reasons)

    def waiting(self, site):
        return waiting(self.home(site), self.home(site).decisions())

    def spent(self):
        return [self.home(site).checked_balance().spent().epsilon for site in self.sizes]

    def at_rest(self, *sites):
        """Waits until the sites have closed their runs, and audits their homes."""
        for home in map(self.home, sites or self.sizes):
            eventually(lambda home=home: not any(home.path.glob("requests/*")))
            audit = veilfed.audit_folder(home.path)
            assert audit.ok, (audit.problems, [run.problems or run.headline for run in audit.runs])
            assert not any(home.path.glob("private/*/snapshot*"))
