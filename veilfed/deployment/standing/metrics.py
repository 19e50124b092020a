"""Figures for Prometheus. They follow from the queue and the account, and never from records."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from protocol.addresses import Address
from veilfed.errors import VeilfedError


class Gauge(NamedTuple):
    """With a `label`, there is a value for each of that label's values."""

    name: str
    meaning: str
    values: float | Mapping[str, float]
    label: str = ""


@contextmanager
def serving_metrics(listen: str | None, gauges: Callable[[], Iterable[Gauge]]) -> Iterator[None]:
    if listen is None:
        yield
        return
    from prometheus_client import CollectorRegistry, start_http_server
    from prometheus_client.core import GaugeMetricFamily

    class Collector:
        def collect(self) -> Iterator[GaugeMetricFamily]:
            for name, meaning, values, label in gauges():
                family = GaugeMetricFamily(f"veilfed_{name}", meaning, labels=[label] * bool(label))
                for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
                    family.add_metric([key] * bool(label), value)
                yield family

    # The default registry would add the process's memory and processor time, which follow records.
    address, registry = Address.parse(listen), CollectorRegistry()
    collector: Any = Collector()
    registry.register(collector)
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise VeilfedError(f"Cannot serve metrics on {address}: {error.strerror}.") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
