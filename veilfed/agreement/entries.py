"""The fields that an audit reads from each kind of entry. A signature does not vouch for a form."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from dp.terms import Terms

# A ledger's length and the hash of its last line, as the coordinator saw them.
Head = tuple[Annotated[int, Field(ge=0)], str]


class _Entry(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    ledger: str
    index: int
    time: str


class _InAttempt(_Entry):
    round: int
    attempt: int

    @property
    def when(self) -> tuple[int, int]:
        return self.round, self.attempt


class ApprovalEntry(_Entry):
    kind: Literal["approval"]
    software: str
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


class Signals(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    scored: str | None = None
    counts: list[tuple[float, float]] | None = None
    accuracy: float | None = None
    deviation: float | None = None
    cosine: float | None = None


class ReleaseFields(BaseModel):
    """Without privacy the noise multiplier is 0, which the accountant's own `Release` refuses."""

    records: Literal["train", "validation"]
    sampling_rate: float
    noise_multiplier: float
    steps: int = Field(ge=1)


class SpendEntry(_InAttempt):
    kind: Literal["spend"]
    epsilon: float | None
    epsilon_guarantee: float | None
    fallback_epsilon: float | None = None
    delta: float
    releases: list[ReleaseFields]
    signals: Signals = Signals()
    engine: str | None = None
    quality: float | None = None
    weight: float | None = None
    lowered_by: str | None = None
    left: list[str] = []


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


class EndEntry(_Entry):
    kind: Literal["end"]
    reason: str


class LogCloseEntry(_Entry):
    kind: Literal["close"]
    reason: str
    rounds: int
    model: str | None
    result: str | None = None
    site_models: str | None
    summary: str
    heads: dict[str, Head]


SITE_ENTRY: TypeAdapter[Any] = TypeAdapter(
    Annotated[ApprovalEntry | EnterEntry | SpendEntry | SiteCloseEntry, Field(discriminator="kind")]
)
LOG_ENTRY: TypeAdapter[Any] = TypeAdapter(
    Annotated[
        StartEntry | BeginEntry | AttemptEntry | EndEntry | LogCloseEntry,
        Field(discriminator="kind"),
    ]
)
