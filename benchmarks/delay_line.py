"""A relay on loopback that adds a round-trip time. It has a process of its own, so that it never
waits for the interpreter of the party that is being timed."""

import multiprocessing
import queue
import socket
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache


def delayed(port: int, round_trip_ms: float) -> int:
    """A port that leads to `port` with this round trip in all, until this process ends."""
    return _start(port, _to_hold(round_trip_ms)) if round_trip_ms else port


def measured_round_trip(round_trip_ms: float) -> float:
    """The milliseconds that one byte takes through `delayed` and back."""
    return _time(lambda port: delayed(port, round_trip_ms))


@cache
def _to_hold(round_trip_ms: float) -> float:
    """Less what the relay and loopback take themselves."""
    return max(0.0, 2 * round_trip_ms - _time(lambda port: _start(port, round_trip_ms)))


def _time(lead_to: Callable[[int], int]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as echo:
        port, times = lead_to(echo.getsockname()[1]), []
        with socket.create_connection(("127.0.0.1", port)) as near, echo.accept()[0] as far:
            for _ in range(15):
                start = time.perf_counter()
                near.sendall(b".")
                far.sendall(far.recv(1))
                near.recv(1)
                times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def _start(port: int, hold_ms: float) -> int:
    listener = socket.create_server(("127.0.0.1", 0))
    arguments = listener, port, hold_ms / 2000
    multiprocessing.get_context("spawn").Process(target=_relay, args=arguments, daemon=True).start()
    return listener.getsockname()[1]


def _relay(listener: socket.socket, port: int, seconds: float) -> None:
    while True:
        near, _ = listener.accept()
        try:
            far = socket.create_connection(("127.0.0.1", port))
        except OSError:
            near.close()
            continue
        for source, sink in (near, far), (far, near):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            held: queue.SimpleQueue = queue.SimpleQueue()
            threading.Thread(target=_take, args=(source, held, seconds), daemon=True).start()
            threading.Thread(target=_give, args=(sink, held), daemon=True).start()


def _take(source: socket.socket, held: queue.SimpleQueue, seconds: float) -> None:
    with suppress(OSError):
        while data := source.recv(2**20):
            held.put((time.perf_counter() + seconds, data))
    held.put(None)


def _give(sink: socket.socket, held: queue.SimpleQueue) -> None:
    with suppress(OSError):
        for due, data in iter(held.get, None):
            time.sleep(max(0.0, due - time.perf_counter()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)
