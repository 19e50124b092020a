"""A standing rule: the runs that a person approves in advance."""

from datetime import UTC, date, datetime
from typing import Literal

from pydantic import Field

from dp.lifetime import USUAL_DELTA, Budget, total
from veilfed.agreement.offer import KINDS, Kind, Offer
from veilfed.agreement.policy import PROTECTIONS
from veilfed.agreement.terms import RunTerms
from veilfed.plan.section import Section
from veilfed.text import listed

USUAL_PARAMETERS = 10_000_000
# A site works on one run at a time, so a person decides on one that could hold it for long.
MOST_ROWS, MOST_STEPS, MOST_BYTES = 64, 1000, 2 * 1024**3
MOST_RESOLUTION, MOST_TOKENS = 256, 512
_PLURALS = {"study": "studies", "training": "trainings", "evaluation": "evaluations"}


class Rule(Section):
    """`total` is the plain sum of its runs' epsilons. It holds to the end of `until`, in UTC."""

    analyst: str
    data: str
    kinds: tuple[Kind, ...] = Field(default=KINDS, min_length=1)
    epsilon: float = Field(gt=0, le=1000)
    total: float = Field(gt=0, le=10**6)
    until: date
    delta: float = Field(default=USUAL_DELTA, gt=0, lt=1)
    protection: Literal["masks", "masks+he"] = "masks"
    shared_noise: bool = False
    parameters: int = Field(default=USUAL_PARAMETERS, ge=1)

    @property
    def has_expired(self) -> bool:
        return datetime.now(UTC).date() > self.until

    def applies_to(self, analyst: str, data: str, kind: Kind) -> bool:
        same = (analyst, data) == (self.analyst, self.data)
        return same and kind in self.kinds and not self.has_expired

    def excess(self, cost: Budget, used: Budget) -> str | None:
        """How a run passes the limits on privacy loss, after the rule's earlier runs."""
        if cost.epsilon > self.epsilon:
            return f"allows epsilon {self.epsilon:g} a run, and this asks for {cost.epsilon:g}"
        if cost.delta > self.delta:
            return f"allows delta {self.delta:g} a run, and this asks for {cost.delta:g}"
        if total([used, cost]).epsilon > self.total:
            return f"allows epsilon {self.total:g} in all, of which {used.epsilon:g} is used"
        return None

    def gap(self, terms: RunTerms, parameters: int, offer: Offer) -> str | None:
        """What else in a private run needs a person."""
        if terms.plan.own_code:
            return "never covers code"
        if terms.plan.shares_noise and not self.shared_noise:
            return "does not cover shared noise"
        if PROTECTIONS.index(terms.protection) < PROTECTIONS.index(self.protection):
            return f"asks for the protection {self.protection}"
        if "load" in terms.leaves:
            return "never lets a machine's load leave"
        models = [terms.plan.model, *terms.plan.site_models.values()]
        if any(model.backbone and (model.hidden or model.top_blocks) for model in models):
            # Their weights, and the memory for their features, are not known before they are built.
            return "covers an encoder only under one linear layer"
        if terms.plan.task.kind == "next-token":
            return "never covers a language model, whose memory grows with its vocabulary"
        if parameters > self.parameters:
            return f"covers {self.parameters:,} parameters, and this model has {parameters:,}"
        plan, options = terms.plan, terms.plan.aggregation.options.values()
        steps = [site.steps for site in terms.distinct_sites()]
        text = plan.task.text_column
        work = {
            "rows of a person": ((plan.most_rows or 1) * plan.training.views, MOST_ROWS),
            "pixels a side": (max(model.resolution or 0 for model in models), MOST_RESOLUTION),
            "tokens of a text": (text.length if text and text.tokenizer else 0, MOST_TOKENS),
            "steps a round": (max(*steps, *(o for o in options if type(o) is int), 1), MOST_STEPS),
            "bytes of encoded records": (offer.encoded_bytes(plan), MOST_BYTES),
        }
        over = (f"covers {most:,} {what}" for what, (asked, most) in work.items() if asked > most)
        return next(over, None)

    def in_words(self) -> str:
        noise = "local or shared" if self.shared_noise else "local"
        return (
            f"{self.analyst} may run {listed(_PLURALS[kind] for kind in self.kinds)} on "
            f"{self.data} until {self.until}: up to epsilon {self.epsilon:g} a run and "
            f"{self.total:g} in all, at delta {self.delta:g}, with {noise} noise, "
            f"{self.protection} and at most {self.parameters:,} parameters."
        )
