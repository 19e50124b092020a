"""A run's network settings."""

from pathlib import Path

from protocol.addresses import Address, Proxy
from protocol.dialing import Dialer
from protocol.frames import MAX_PAYLOAD_BYTES
from protocol.keys import Identity
from protocol.settings import Settings
from veilfed import SOFTWARE
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.run_folder import RunFolder
from veilfed.deployment.home import Home, Place
from veilfed.errors import VeilfedError

MAX_SECONDS = 365 * 86_400


def settings_for(agreement: Agreement, payload_limit: int = MAX_PAYLOAD_BYTES) -> Settings:
    return Settings(agreement.roster, agreement.digest, SOFTWARE, payload_limit)


def dialer_for(identity: Identity, agreement: Agreement, address: str, proxy: str | None) -> Dialer:
    through = Proxy.parse(proxy) if proxy else None
    return Dialer(identity, settings_for(agreement), Address.parse(address), through)


def check_seconds(**options: float) -> None:
    for option, seconds in options.items():
        if not 0 < seconds <= MAX_SECONDS:
            raise VeilfedError(
                f"--{option} is {seconds:g}, but it must be above 0 and at most {MAX_SECONDS:,} "
                "seconds."
            )


def is_serving(run: Place, address: str, proxy: str | None, home: Place | None) -> bool:
    """Ask the coordinator's gRPC health service, with the keys of any party to the run."""
    agreement = RunFolder(Path(run)).read_agreement()
    return dialer_for(Home.at(home).identity, agreement, address, proxy).is_healthy()
