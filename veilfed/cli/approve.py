"""`veilfed approve`."""

from typing import Annotated

import typer

from veilfed.cli.deploying import By, HomeOption, RosterFile
from veilfed.cli.options import PlanFile
from veilfed.cli.terminal import console, text
from veilfed.errors import VeilfedError


def approve(
    plan: PlanFile,
    roster: RosterFile,
    purpose: Annotated[str, typer.Option(help="What the model is for. It goes on the ledger.")],
    by: By = None,
    digest: Annotated[
        str | None, typer.Option(help="Approve without asking, if the files have this digest.")
    ] = None,
    group: Annotated[
        str | None, typer.Option(help="Charge one declared group of people, not all.")
    ] = None,
    home: HomeOption = None,
) -> None:
    """Show what a run means for this site, and reserve its cost."""
    from veilfed.audit.words import plan_digest, terms_in_words
    from veilfed.cli.audit_tables import print_description
    from veilfed.deployment.approval import Review
    from veilfed.deployment.home import checked_note
    from veilfed.deployment.rosters import spoken

    checked_note("--purpose", purpose)
    review = Review(plan, roster, by=by, group=group, home=home)
    print_description(terms_in_words(review.agreement, review.site))
    console.print(text(review.budget_in_words()))
    console.print(f"Plan, as on a statement: {plan_digest(review.agreement)}", end="\n\n")
    console.print(text(f"Digest: {spoken(review.agreement.digest)}", "bold"))
    if digest is None:
        review.check()
        console.print("Compare it by phone with the organiser and with the other sites.")
        if not typer.confirm("Is theirs the same, and do you approve this run?"):
            review.refuse("Declined when asked.")
            raise VeilfedError("The run is not approved. The refusal is on record.")
    review.approve(review.agreement.digest if digest is None else digest, purpose)
    console.print("Approved. Join with `veilfed site`.")
