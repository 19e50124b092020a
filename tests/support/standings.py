"""Standings for tests of the FedDAAW rules."""

from hypothesis import settings
from hypothesis import strategies as st

from feddaaw.signals import Signal
from feddaaw.standing import Standing, update

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)

signals = st.builds(
    Signal,
    st.none() | st.floats(-1, 2),
    st.floats(0, 1),
    st.floats(0, 1),
    st.booleans(),
    st.none() | st.floats(-1, 1),
)


def after(history):
    standing = Standing()
    for signal in history:
        standing = update(standing, signal)
    return standing


standings = st.lists(signals, max_size=4).map(after)


def site(trained=None, received=None, cosine=None, deviation=0.02, doubt=0.02, releases=3):
    """A site that has released the same values a few times."""
    history = [Signal(cosine=cosine)]
    for accuracy, of_trained in ((trained, True), (received, False)):
        history += [Signal(accuracy, deviation, doubt, of_trained)] * releases
    return after(history)
