"""`veilfed explain`."""


def explain() -> None:
    """Show what a trained model makes of each column."""
