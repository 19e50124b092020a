"""Every field of a site's ledger and of the coordinator's log, for writers and readers alike."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from dp.ledger import Ledger
from dp.terms import Terms
from protocol.keys import Identity
from veilfed import SOFTWARE
from veilfed.agreement.agreement import Agreement
from veilfed.agreement.run_folder import RunFolder

Whole = Annotated[int, Field(strict=True, ge=0)]
Number = Annotated[float, Field(strict=True)]
Amount = Annotated[float, Field(strict=True, ge=0)]
# A ledger's length and the hash of its last line, as the coordinator saw them.
Head = tuple[Whole, str]


class _Fields(BaseModel):
    # A field that is not listed here would leave a site unannounced.
    model_config = ConfigDict(allow_inf_nan=False, extra="forbid")


class _Entry(_Fields):
    version: int
    ledger: str
    index: int
    previous: str
    time: str
    software: str
    signature: str


class _InAttempt(_Entry):
    round: Whole
    attempt: Whole

    @property
    def when(self) -> tuple[int, int]:
        return self.round, self.attempt


class ApprovalEntry(_Entry):
    kind: Literal["approval"]
    site: str
    run: str
    roster: str
    unit: str
    simulated: bool
    approver: str
    purpose: str
    terms: Terms


class EnterEntry(_InAttempt):
    kind: Literal["enter"]
    share: Amount | None = None  # of the budget, for a study's query
    key: str | None = None  # the digest of the sites' shared key
    history: str | None = None  # in asynchronous rounds, the head of all states so far
    cpu: Amount | None = None
    memory: Amount | None = None


class SignalFields(_Fields):
    scored: str | None = None
    counts: list[tuple[Number, Number]] | None = None
    accuracy: Number | None = None
    deviation: Amount | None = None
    doubt: Amount | None = None
    answers: tuple[Number, Number] | None = None
    answers_deviation: Amount | None = None
    centre: list[Number] | None = None
    cosine: Number | None = None
    cosine_deviation: Amount | None = None


class ReleaseFields(_Fields):
    """Without privacy the noise multiplier is 0, which the accountant's `Release` refuses."""

    records: Literal["train", "validation"]
    sampling_rate: Amount
    noise_multiplier: Amount
    steps: Whole = Field(ge=1)


class SpendEntry(_InAttempt):
    kind: Literal["spend"]
    epsilon: Amount | None
    epsilon_guarantee: Amount | None
    fallback_epsilon: Amount | None = None
    delta: Amount
    releases: list[ReleaseFields]
    binding: str | None = None
    signals: SignalFields = Field(default_factory=SignalFields)
    engine: str | None = None
    quality: Amount | None = None
    weight: Amount | None = None
    lowered_by: str | None = None
    left: list[str] = []


class UploadEntry(_InAttempt):
    """In asynchronous rounds, the sum that the last spend's vector went into."""

    kind: Literal["upload"]
    binding: str
    history: str
    age: Whole
    quality: Amount
    weight: Amount
    lowered_by: str | None = None


class SiteCloseEntry(_Entry):
    kind: Literal["close"]
    reason: str
    rounds: int
    model: str | None = None
    result: str | None = None
    keyed: bool = False


class StartEntry(_Entry):
    kind: Literal["start"]
    run: str


class BeginEntry(_InAttempt):
    kind: Literal["begin"]


class AttemptEntry(_InAttempt):
    kind: Literal["attempt"]
    outcome: Literal["done", "failed"]
    reason: str = ""
    chances: dict[str, float]
    weights: dict[str, float] = {}
    dropped: dict[str, str]
    epsilons: dict[str, float | None] = {}
    heads: dict[str, Head]
    test: dict[str, float | None] | None = None
    validation_accuracy: float | None = None
    overflowed: int | None = None
    bytes_up: int
    bytes_down: int
    seconds: float | None = None  # only in logs of 0.1.0
    simulated_time: Amount | None = None


class WithdrawalEntry(_Entry):
    kind: Literal["withdrawal"]
    site: str
    notice: str  # the site's signature
    rounds: int


class EndEntry(_Entry):
    kind: Literal["end"]
    reason: str
    rounds: int


class LogCloseEntry(_Entry):
    kind: Literal["close"]
    reason: str
    rounds: int
    model: str | None
    result: str | None = None
    trained: list[str] = []  # the tensors that `result` covers
    site_models: str | None
    summary: str
    heads: dict[str, Head]


SITE_ENTRY: TypeAdapter[Any] = TypeAdapter(
    Annotated[
        ApprovalEntry | EnterEntry | SpendEntry | UploadEntry | SiteCloseEntry,
        Field(discriminator="kind"),
    ]
)
LOG_ENTRY: TypeAdapter[Any] = TypeAdapter(
    Annotated[
        StartEntry | BeginEntry | AttemptEntry | WithdrawalEntry | EndEntry | LogCloseEntry,
        Field(discriminator="kind"),
    ]
)


FINISHED = "finished"


@dataclass(frozen=True)
class Consent:
    approver: str
    purpose: str


def open_log(agreement: Agreement, identity: Identity, folder: RunFolder) -> Ledger:
    log = _open(agreement, identity, folder.log, LOG_ENTRY)
    if not log.length:
        log.append("start", run=agreement.digest)
    return log


def open_ledger(
    agreement: Agreement, identity: Identity, folder: RunFolder, terms: Terms, consent: Consent
) -> Ledger:
    ledger = _open(agreement, identity, folder.ledger(identity.name), SITE_ENTRY)
    if not ledger.length:
        ledger.append(
            "approval",
            site=identity.name,
            run=agreement.digest,
            roster=agreement.roster.digest,
            unit=agreement.plan.unit,
            simulated=agreement.simulated,
            approver=consent.approver,
            purpose=consent.purpose,
            terms=terms.to_fields(),
        )
    return ledger


def approved_terms(ledger: Ledger) -> Terms:
    """The terms on the ledger hold for the whole run, whatever a later release would calibrate."""
    return Terms.from_fields(next(ledger.entries())["terms"])


def _open(agreement: Agreement, own: Identity, path: Path, schema: TypeAdapter[Any]) -> Ledger:
    return Ledger(
        path,
        own.sign,
        own.card.verify,
        SOFTWARE,
        name=agreement.digest,
        sync=not agreement.simulated,  # nothing leaves a simulation
        schema=schema.validate_python,
    )
