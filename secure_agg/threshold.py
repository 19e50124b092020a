"""The rule that ties a cohort's size n, its threshold t and the c colluders that it withstands.

2t > n + c: two groups of t signers share an honest site, so only one survivor list gets a quorum.
t >= c + 2: a sum holds at least two honest inputs, so the colluders cannot subtract down to one.
"""

from secure_agg.errors import SecureAggError

# Each site's work grows with the cohort, and an encrypted total is exact up to this many inputs.
MAX_COHORT = 255


def least_threshold(n: int, c: int) -> int:
    """The smallest safe threshold, which survives the most dropouts."""
    t = max((n + c) // 2 + 1, c + 2)
    check_threshold(n, t, c)
    return t


def check_threshold(n: int, t: int, c: int) -> None:
    if c < 0:
        raise SecureAggError(f"The number of colluders is {c}; it must be 0 or more.")
    if n > MAX_COHORT:
        raise SecureAggError(
            f"A cohort of {n} sites is above the limit of {MAX_COHORT} for a masked sum. "
            "Draw a smaller cohort each round."
        )
    if n < c + 2:
        raise SecureAggError(
            f"A masked sum that withstands {c} colluders needs at least {c + 2} sites, "
            f"and the cohort has {n}. Add sites or allow for fewer colluders."
        )
    if not (2 * t > n + c and c + 2 <= t <= n):
        raise SecureAggError(
            f"A threshold of {t} is not safe for {n} sites with {c} colluders. "
            f"Choose one from {least_threshold(n, c)} to {n}."
        )
