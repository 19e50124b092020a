"""Real servers, clients and relays on loopback."""

import contextlib
import queue
import socket
import threading
import time
from concurrent.futures import Future

from protocol.addresses import Address
from protocol.client import Client
from protocol.dialing import Dialer
from protocol.keys import Identity
from protocol.roster import Roster
from protocol.server import Server
from protocol.settings import Settings

PATIENCE = 120  # seconds; reached only when a test is failing
ANY_PORT = Address("127.0.0.1", 0)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def in_background(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return Address(*listener.getsockname())


class Network(contextlib.ExitStack):
    """The parties of one roster. Everything started through it is closed with it."""

    def __init__(self, names=("a", "b", "c"), **settings):
        super().__init__()
        self.coordinator = Identity.generate("coordinator")
        self.identities = {name: Identity.generate(name) for name in names}
        cards = [identity.card for identity in self.identities.values()]
        roster = Roster.create(self.coordinator.card, cards, dict.fromkeys(names, 100))
        self.settings = Settings(roster, "ab" * 32, "1.0", **settings)

    def listen(self, address=ANY_PORT, grace=PATIENCE, **options):
        self.server = Server(self.coordinator, self.settings, address, grace=grace, **options)
        return self.enter_context(self.server).link

    def dialer(self, name, address=None, proxy=None):
        return Dialer(self.identities[name], self.settings, address or self.server.address, proxy)

    def serve(self, name, handle=lambda packet: packet, address=None, proxy=None):
        client = Client(self.dialer(name, address, proxy))
        self.callback(client.stop)
        return in_background(client.serve, handle)

    def wait_for(self, *names):
        assert self.server.link.wait_for(set(names).issubset, PATIENCE) >= set(names)

    def relay(self, **options):
        return self.enter_context(Relay(self.server.address, **options))


class Relay:
    """Forwards TCP to one address. It can cut or stall an upload, or act as a CONNECT proxy."""

    def __init__(self, target, cut_after=None, stall_after=None, login=None):
        self.target, self.login = target, login
        self.cut_after, self.stall_after = cut_after, stall_after
        self.uploaded = self.connections = 0
        self.tunnels = queue.Queue()
        self.stalled = threading.Event()
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self._listener.getsockname())
        in_background(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()

    def cut(self):
        sockets, self._sockets = self._sockets, []
        for end in sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    def _accept(self):
        while True:
            near, _ = self._listener.accept()
            self._sockets.append(near)
            self.connections += 1
            if self.login and not self._open_tunnel(near):
                continue
            far = socket.create_connection((self.target.host, self.target.port))
            self._sockets.append(far)
            in_background(self._pump, near, far, True)
            in_background(self._pump, far, near, False)

    def _open_tunnel(self, near):
        request = b""
        while not request.endswith(b"\r\n\r\n") and (byte := near.recv(1)):
            request += byte
        self.tunnels.put(request.split()[1].decode())
        allowed = self.login.encode() in request
        near.sendall(b"HTTP/1.1 %s\r\n\r\n" % (b"200 OK" if allowed else b"407 Login Needed"))
        return allowed

    def _pump(self, source, sink, upward):
        while data := source.recv(65536):
            self.uploaded += upward * len(data)
            if upward and self.cut_after and self.uploaded > self.cut_after:
                self.cut_after = None
                return self.cut()
            if upward and self.stall_after and self.uploaded > self.stall_after:
                return self.stalled.set()
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)
