"""What analysts and sites say at the coordinator's desk, and what it says to them."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from protocol.desk import ANSWER_SECONDS, Desk
from protocol.link import Packet
from protocol.settings import PROTOCOL_VERSION
from veilfed.agreement.offer import Kind, Offer
from veilfed.errors import VeilfedError
from veilfed.text import printable

MAX_OPEN_RUNS = 500
MAX_TEXT = 2000
# A party that waits for news asks again after this long, so that a dead call is found.
WATCH_SECONDS = 20.0
TRANSFER_SECONDS = 3600.0
# What an analyst gets of a run folder: all that an audit reads.
BUNDLED = re.compile(
    r"(run|plan|roster|request|federation|summary)\.json|coordinator\.jsonl|(model|sums)\.safetensors"
    r"|ledgers/[A-Za-z0-9][\w.-]*\.jsonl",
    re.ASCII,
)

RunId = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
# Another party's words are shown to people.
Line = Annotated[str, AfterValidator(lambda text: printable(text[:MAX_TEXT]))]
RunState = Literal[
    "waiting", "running", "finished", "ended early", "refused", "cancelled", "failed"
]
OPEN_STATES = ("waiting", "running")


class _Message(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


Parsed = TypeVar("Parsed", bound=_Message)


class SiteAnswer(_Message):
    state: Literal["pending", "approved", "refused", "withdrawn", "done"]
    reason: Line = ""
    notice: str = Field(default="", pattern="^([0-9a-f]{128})?$")  # the signature on a withdrawal


class BudgetLeft(_Message):
    epsilon: float
    delta: float
    runs_at_epsilon_1: int


class SiteFacts(_Message):
    """All of it follows from the site's account, and nothing from its records."""

    roster: str = Field(default="", max_length=64)
    offers: dict[Line, Offer] = Field(default_factory=dict, max_length=100)
    left: dict[Line, BudgetLeft] = Field(default_factory=dict, max_length=100)


class SiteReport(_Message):
    facts: SiteFacts
    answers: dict[RunId, SiteAnswer] = Field(max_length=MAX_OPEN_RUNS)
    held: list[RunId] = Field(max_length=MAX_OPEN_RUNS)  # approved, and not yet closed


class Order(_Message):
    action: Literal["wait", "serve", "close"]
    reason: Line = ""


class Orders(_Message):
    roster: str
    runs: dict[RunId, Order] = Field(max_length=2 * MAX_OPEN_RUNS)


class RunView(_Message):
    """A run as the coordinator stores it, and shows it to its analyst and the organiser."""

    version: Literal[1] = 1
    id: RunId
    analyst: Line
    data: Line
    kind: Kind
    purpose: Line
    epsilon: float | None
    submitted: Line
    state: RunState = "waiting"
    reason: Line = ""
    round: int = 0
    rounds: int
    answers: dict[Line, SiteAnswer | None]
    sites: list[Line] = []  # that take part, once it has begun
    begun: bool = False
    stop: Line = ""  # why it is to end early
    cancelled: bool = False
    owed: list[Line] = []  # the sites that were away when the result was handed out
    changes: int = 0

    @property
    def is_open(self) -> bool:
        return self.state in OPEN_STATES


class SiteView(SiteFacts):
    connected: bool


class Overview(_Message):
    roster: str
    sites: dict[Line, SiteView]


class RunList(_Message):
    runs: list[RunView]


def packet(fields: dict[str, Any] | _Message, payload: bytes = b"") -> Packet:
    text = fields.model_dump_json() if isinstance(fields, _Message) else json.dumps(fields)
    return Packet(text.encode(), payload)


def ask(
    desk: Desk,
    call: str,
    payload: bytes = b"",
    seconds: float | None = ANSWER_SECONDS,
    **fields: Any,
) -> tuple[dict[str, Any], bytes]:
    """Raises VeilfedError with the coordinator's reason, if it refuses."""
    reply = desk.ask(
        packet({"protocol": PROTOCOL_VERSION, "call": call, **fields}, payload), seconds
    )
    try:
        answer = dict(json.loads(reply.header))
    except (ValueError, TypeError, RecursionError):
        raise VeilfedError(_UNREADABLE) from None
    if "refused" in answer:
        raise VeilfedError(printable(str(answer["refused"])[:MAX_TEXT]))
    return answer, bytes(reply.payload)


def ask_for(kind: type[Parsed], desk: Desk, call: str, **fields: Any) -> Parsed:
    answer, _ = ask(desk, call, **fields)
    try:
        return kind.model_validate(answer)
    except ValueError:
        raise VeilfedError(_UNREADABLE) from None


_UNREADABLE = "The coordinator's answer cannot be read. Upgrade the older of the two."
