"""Standings for tests of the FedDAAW rules."""

from hypothesis import settings
from hypothesis import strategies as st

from feddaaw.signals import Signal
from feddaaw.standing import Standing, update
from feddaaw.weights import Scale

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)

ROUNDS = 100
TEN_CLASSES, TWO_CLASSES = Scale(0.1, False, ROUNDS), Scale(0.5, True, ROUNDS)

signals = st.builds(
    Signal,
    st.none() | st.floats(-1, 2),
    st.floats(0, 1),
    st.floats(0, 1),
    st.booleans(),
    st.none() | st.floats(-1, 1),
    st.none() | st.floats(1e-6, 1),
    st.just(()) | st.tuples(st.floats(-9, 9), st.floats(-9, 9)),
    st.floats(0, 1),
    st.integers(0, ROUNDS),
)
scales = st.builds(Scale, st.floats(1e-6, 0.5), st.booleans(), st.just(ROUNDS))


def after(history):
    standing = Standing()
    for signal in history:
        standing = update(standing, signal)
    return standing


standings = st.lists(signals, max_size=4).map(after)


def site(trained=None, received=None, cosine=None, pull=None, deviation=0.02, doubt=0.02, round=90):
    """A site that has released the same values a few times."""
    history = [Signal(cosine=cosine), Signal(cosine=pull and pull / 100, cosine_deviation=0.01)]
    for accuracy, of_trained in ((trained, True), (received, False)):
        history += [Signal(accuracy, deviation, doubt, of_trained, round=round)] * 3
    return after(history)
