"""Which sites still take part, and waiting for them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from protocol.link import Link
from veilfed.errors import VeilfedError
from veilfed.federation.conversation import Conversation
from veilfed.federation.coordinator.record import RunRecord
from veilfed.federation.journal import Journal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Patience:
    """Seconds to wait."""

    reply: float = 3600.0  # for a site's answer, training included
    gather: float = 600.0  # for all sites at the start and the end, before going on with enough
    quorum: float = 86_400.0  # for enough sites, before stopping


class Attendance:
    def __init__(self, run: RunRecord, link: Link, patience: Patience) -> None:
        self._run, self.link, self.patience = run, link, patience
        self.needed = run.job.terms.quorum.min_sites

    def talk(self, when: tuple[int, int], journal: Journal | None = None) -> Conversation:
        return Conversation(self._run.members, self.link, when, self.patience.reply, journal)

    def open_sites(self) -> list[str]:
        for site, notice in self.link.withdrawals().items():
            if self._run.note_withdrawal(site, notice):
                log.info("site withdrew", extra={"site": site})
        return [site for site, member in self._run.members.items() if member.is_open]

    def wait(self, sites: Sequence[str], least: int, timeout: float) -> list[str]:
        """Those of the sites that are at hand, once `least` are, or all that have not withdrawn."""
        wanted = set(sites)

        def enough(there: frozenset[str]) -> bool:
            left = wanted.difference(self.link.withdrawals())
            return len(left & there) >= min(least, len(left))

        if timeout and not enough(there := self.link.wait_for(enough, 0)):
            self._run.waiting_for = [site for site in sites if site not in there]
            log.info("waiting", extra={"sites": ", ".join(self._run.waiting_for[:20])})
        try:
            there = self.link.wait_for(enough, timeout).difference(self.link.withdrawals())
        finally:
            self._run.waiting_for = []
        return [site for site in sites if site in there]

    def quorum(self, sites: Sequence[str]) -> list[str] | None:
        """Those at hand, once a round can start. None if too many have withdrawn meanwhile."""
        there = self.wait(sites, self.needed, self.patience.quorum)
        if len(there) >= self.needed:
            return there
        if not self.link.withdrawals().keys().isdisjoint(sites):
            return None
        raise VeilfedError(
            f"Only {len(there)} sites are connected and able, and a round needs {self.needed}. The "
            f"run stopped after round {self._run.progress.rounds_done}; the same command takes it "
            "up again, and --end-now hands out the model as it is."
        )
