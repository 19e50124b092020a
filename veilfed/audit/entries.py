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


class Approval(_Entry):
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


class Enter(_InAttempt):
    kind: Literal["enter"]


class Signals(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    scored: str | None = None
    counts: list[tuple[float, float]] | None = None
    accuracy: float | None = None
    deviation: float | None = None
    cosine: float | None = None


class Release(BaseModel):
    """Without privacy the noise multiplier is 0, which the accountant's own `Release` refuses."""

    records: Literal["train", "validation"]
    sampling_rate: float
    noise_multiplier: float
    steps: int = Field(ge=1)


class Spend(_InAttempt):
    kind: Literal["spend"]
    epsilon: float | None
    epsilon_guarantee: float | None
    fallback_epsilon: float | None = None
    delta: float
    releases: list[Release]
    signals: Signals = Signals()
    engine: str | None = None
    quality: float | None = None
    weight: float | None = None
    lowered_by: str | None = None
    left: list[str] = []


class SiteClose(_Entry):
    kind: Literal["close"]
    reason: str
    rounds: int
    model: str | None = None
    result: str | None = None
    keyed: bool = False


class Start(_Entry):
    kind: Literal["start"]
    run: str


class Begin(_InAttempt):
    kind: Literal["begin"]


class Attempt(_InAttempt):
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


class End(_Entry):
    kind: Literal["end"]
    reason: str


class LogClose(_Entry):
    kind: Literal["close"]
    reason: str
    rounds: int
    model: str | None
    result: str | None = None
    site_models: str | None
    summary: str
    heads: dict[str, Head]


SITE_ENTRY: TypeAdapter[Any] = TypeAdapter(
    Annotated[Approval | Enter | Spend | SiteClose, Field(discriminator="kind")]
)
LOG_ENTRY: TypeAdapter[Any] = TypeAdapter(
    Annotated[Start | Begin | Attempt | End | LogClose, Field(discriminator="kind")]
)
