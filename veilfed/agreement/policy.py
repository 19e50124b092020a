"""The least protection that a site accepts. It is kept in the site's account."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from veilfed.agreement.terms import RunTerms
from veilfed.errors import VeilfedError
from veilfed.plan.loading import describe_error
from veilfed.plan.section import Section

# Weakest first.
NOISES = ("none", "shared", "local")
PROTECTIONS = ("none", "masks", "masks+he")


class Policy(Section):
    noise: Literal["none", "shared", "local"] = "shared"
    protection: Literal["none", "masks", "masks+he"] = "masks"
    min_sites: int = Field(default=1, ge=1)
    colluders: int = Field(default=0, ge=0)
    units: Literal["mixed", "same"] = "same"

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise VeilfedError(f"policy: {describe_error(error, cls)}") from None

    def check(self, terms: RunTerms) -> None:
        quorum, protection = terms.quorum, terms.protection
        noise = terms.plan.privacy.noise if terms.private else "none"
        offers = {
            "noise": (noise, NOISES.index(noise) >= NOISES.index(self.noise)),
            "protection": (
                protection,
                PROTECTIONS.index(protection) >= PROTECTIONS.index(self.protection),
            ),
            "min_sites": (quorum.min_sites, quorum.min_sites >= self.min_sites),
            "colluders": (quorum.colluders, quorum.colluders >= self.colluders),
        }
        for key, (offered, enough) in offers.items():
            if not enough:
                raise VeilfedError(
                    f"The plan offers {_in_words(key, offered)}, and this site's policy asks for "
                    f"{_in_words(key, getattr(self, key))} or better. Ask the organiser for a "
                    f"stronger plan, or lower the policy: `veilfed account --policy {key}=...`."
                )


def _in_words(key: str, value: object) -> str:
    absent = {"noise": "no differential privacy", "protection": "no masks"}
    return absent[key] if value == "none" else f"{key} = {value}"
