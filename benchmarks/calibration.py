"""Time to calibrate the noise, beside Opacus with its PRV accountant, and to account for a round.

    python benchmarks/calibration.py

Imports are left out for both. Every figure starts from empty caches. Opacus stops within 0.01 of
the target and veilfed within 0.1% of it.
"""

import time
import warnings

from opacus.accountants.utils import get_noise_multiplier

from dp import accountant, privacy_loss

DELTA = 1e-5
# Epsilon, sampling rate, steps.
SETTINGS = [(3, 0.3, 200), (3, 0.04, 480), (3, 0.017, 2400), (1, 0.017, 2400), (8, 0.001, 10_000)]
ROUNDS = 2000


def timed(function, *arguments, **options):
    for cached in (
        accountant.calibrate,
        accountant._composed,
        privacy_loss._prepare,
        privacy_loss._survival,
    ):
        cached.cache_clear()
    start = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start


def account_each_round(rate, noise):
    for steps in range(1, ROUNDS + 1):
        accountant.epsilon([accountant.Release("train", rate, noise, steps)], DELTA)


def main():
    warnings.filterwarnings("ignore", module="opacus")
    print("epsilon    rate   steps |  noise  seconds | Opacus  seconds | time ratio | ms a round")
    for epsilon, rate, steps in SETTINGS:
        ours, our_time = timed(accountant.calibrate, epsilon, DELTA, rate, steps)
        theirs, their_time = timed(
            get_noise_multiplier,
            target_epsilon=epsilon,
            target_delta=DELTA,
            sample_rate=rate,
            steps=steps,
            accountant="prv",
        )
        round_ms = timed(account_each_round, rate, ours)[1] / ROUNDS * 1e3
        print(
            f"{epsilon:7} {rate:7} {steps:7} | {ours:6.3f} {our_time:8.3f} | {theirs:6.3f} "
            f"{their_time:8.3f} | {our_time / their_time:10.4f} | {round_ms:10.2f}"
        )


if __name__ == "__main__":
    main()
