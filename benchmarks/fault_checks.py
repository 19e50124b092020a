"""What must hold after a run of faults.py, judged from the witnesses and the files left behind."""

import json
from collections import Counter
from collections.abc import Iterator

from dp.ledger import line_hash, read_lines
from veilfed.agreement.run_folder import RunFolder
from veilfed.audit.verification import audit_folder
from veilfed.deployment.loopback import COORDINATOR, Loopback
from veilfed.deployment.status import status
from veilfed.plan.quorum import quorum_for
from veilfed.workloads.registry import terms_of


def witnessed(parties: Loopback, party: str, event: str) -> list[dict]:
    path = parties.folder / f"{party}.witness"
    lines = read_lines(path) if path.exists() else ()
    return [
        json.loads(line) for line in lines if line.startswith(b'{"event": "%s"' % event.encode())
    ]


def problems(parties: Loopback, exit_codes: dict[str, int]) -> Iterator[str]:
    yield from _ending(parties, exit_codes)
    yield from _sums(parties)
    for site in parties.sizes:
        yield from _ledger(parties, site)
    for folder in (parties.run(COORDINATOR), *map(parties.home, parties.sizes)):
        if not (audit := audit_folder(folder.path)).ok:
            yield f"The audit of {folder.path.name} says: {audit.headline} {audit.problems}"


def _entries(path, kind: str) -> list[dict]:
    return [entry for entry in map(json.loads, read_lines(path)) if entry["kind"] == kind]


def _cap(folder: RunFolder) -> int:
    return terms_of(folder.read_agreement()).cap


def spends_of(parties: Loopback) -> list[int]:
    return [len(_entries(parties.run(site).ledger(site), "spend")) for site in parties.sizes]


def _ending(parties: Loopback, exit_codes: dict[str, int]) -> Iterator[str]:
    """A run finishes, or ends early because too few sites have budget left. All get one model."""
    folder = parties.run(COORDINATOR)
    summary, plan = folder.read_summary(), folder.read_agreement().plan
    finished = summary["rounds"] == plan.rounds
    if finished != (summary["status"] == "finished"):
        yield f"The summary says {summary['status']} after {summary['rounds']} rounds."
    if set(exit_codes.values()) != {0 if finished else 3}:
        yield f"The run {summary['status']}, but the exit codes are {exit_codes}."
    with_budget = sum(count < _cap(folder) for count in spends_of(parties))
    if not finished and with_budget >= quorum_for(plan, parties.sizes).min_sites:
        yield f"The run ended early although {with_budget} sites had budget left."
    encrypted = plan.aggregation.protection == "masks+he"
    if folder.model.exists() == encrypted:
        yield "The coordinator must hold the model without encryption, and only then."
    holders = [*parties.sizes] + [COORDINATOR] * (not encrypted)
    if len({parties.run(party).model.read_bytes() for party in holders}) != 1:
        yield "The parties' models differ."
    for party in exit_codes:
        if "Traceback" in parties.output(party):
            yield f"{party} printed a traceback."


def _ledger(parties: Loopback, site: str) -> Iterator[str]:
    """The ledger held each upload's spend before it left, and no budget is passed."""
    folder = parties.run(site)
    kept = set(map(line_hash, read_lines(folder.ledger(site))))
    spends, plan = _entries(folder.ledger(site), "spend"), folder.read_agreement().plan
    privacy, kind = plan.privacy, "upload" if plan.aggregation.asynchronous else "spend"
    covering = _entries(folder.ledger(site), kind)
    for reply in witnessed(parties, site, "reply"):
        if not kept.issuperset(reply["lines"]):
            yield f"{site} sent a ledger line in {reply['when']} that it no longer holds."
        if reply["step"] == "upload" and reply["on_disk"] != [kind, *reply["when"]]:
            yield f"{site} uploaded in {reply['when']} before its spend was on disk."
    updates = Counter(tuple(update["when"]) for update in witnessed(parties, site, "update"))
    if unpaid := updates - Counter((line["round"], line["attempt"]) for line in covering):
        yield f"{site} made updates with no spend of their own: {list(unpaid)}."
    if len(covering) > len(spends):
        yield f"{site} sent more updates than it paid for."
    if len(spends) > _cap(folder) or any(s["epsilon"] > privacy.epsilon for s in spends):
        yield f"{site} passed its budget."
    if spends and not all(run["charged"] for run in status(parties.home(site).path)["runs"]):
        yield f"The lifetime account of {site} was not charged."


def _sums(parties: Loopback) -> Iterator[str]:
    """Each round is applied once, to the model before it, and holds each survivor's update once."""
    updates = {
        (site, *update["when"]): update["checksum"]
        for site in parties.sizes
        for update in witnessed(parties, site, "update")
    }
    sums = {
        tuple(each["when"]): each
        for party in (COORDINATOR, *parties.sizes)
        for each in witnessed(parties, party, "sum")
    }
    folder = parties.run(COORDINATOR)
    done = [entry for entry in _entries(folder.log, "attempt") if entry["outcome"] == "done"]
    if [entry["round"] for entry in done] != list(range(1, folder.read_summary()["rounds"] + 1)):
        yield "The log does not show each round done exactly once."
    model = None
    for entry in done:
        when = entry["round"], entry["attempt"]
        applied = sums[when]
        expected = sum(updates[site, *when] for site in entry["weights"]) % 2**32
        if applied["checksum"] != expected:
            yield f"The sum of {when} is not the sum of its survivors' updates."
        if model not in (None, applied["before"]):
            yield f"Round {when[0]} did not start from the model that round {when[0] - 1} made."
        model = applied["after"]
