"""The technical words of the statement and the report, for a reader who knows none of them."""

from veilfed.plan.plan import Plan


def glossary(plan: Plan) -> dict[str, str]:
    """Only the words that this plan gives rise to."""
    words = {
        "Site": "An institution that takes part with its own records.",
        "Coordinator": "The party that runs the rounds and adds up what the sites send.",
        "Round": "Each site that joins sends one result, and the results are added up. A round "
        "that fails is tried again, as a new attempt.",
        "Update": "The change that a site's records suggest to the model: a list of numbers, "
        "also called a vector.",
        "Release": "All that a site sends about its records in one attempt.",
    }
    if plan.privacy.enabled:
        words["Clipped, noised"] = (
            f"Each {plan.unit}'s effect is cut to a fixed size, and random numbers are added to "
            "hide it. Epsilon comes from this."
        )
    if plan.aggregation.protection != "none":
        words["Masks"] = (
            "Random numbers that make one site's update unreadable, and cancel when the sites' "
            "updates are added up."
        )
    return words | {
        "Signals": "The few figures that a site sends beside its update, such as an accuracy. "
        "They can set its weight, which is how much its update counts.",
        "Collude": "To pool what each party knows, against the rules. An honest site does not.",
        "Ledger": "A site's signed list of its releases, each written before it leaves.",
        "Plan, roster": "The settings of the run, and the list of its parties with their keys.",
        "Digest": "A fingerprint that changes with any change to what it covers. The run digest "
        "covers the plan and the roster.",
    }
