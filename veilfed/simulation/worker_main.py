"""What a worker does with a request, on a cluster or as a local process."""

import logging
import os
import queue
import signal
import sys
import threading
import traceback
from contextlib import suppress

from veilfed import SOFTWARE
from veilfed.errors import VeilfedError, one_kind_of_error
from veilfed.simulation.workers import Message, read_frame, write_frame

# torch's thread count and generator belong to the process, and a Dask worker may have threads.
_ONE_AT_A_TIME = threading.Lock()


def serve(request: bytes) -> bytes:
    message = Message.from_bytes(request)
    try:
        with _ONE_AT_A_TIME, one_kind_of_error():
            return _do(message).to_bytes()
    except VeilfedError as error:
        return Message({"error": str(error)}).to_bytes()
    except Exception:  # A user's own model or strategy can raise anything.
        return Message({"error": traceback.format_exc(limit=-5)}).to_bytes()


def _do(message: Message) -> Message:
    if message.fields["software"] != SOFTWARE:
        raise VeilfedError(
            f"A worker runs {SOFTWARE}, not {message.fields['software']}. Install the same on all."
        )
    import torch

    from veilfed.simulation import spread_worker
    from veilfed.sweeps import one_run as sweep_worker

    tasks = {
        "run": sweep_worker.run,
        "host": spread_worker.host,
        "deliver": spread_worker.deliver,
        "leave": spread_worker.leave,
    }
    # Sums then run in one order, so a result does not depend on the machine's cores.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return tasks[message.fields["task"]](message)
    finally:
        torch.set_num_threads(threads)


def _serve_pipes() -> None:
    # Ctrl-C and warnings about the data are the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("veilfed").addHandler(logging.NullHandler())
    # The pipes move to other descriptors, where what a user's model prints cannot reach them.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                requests.put(read_frame(incoming))
        # The parent is gone, so work under way is for nobody.
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        answer = serve(requests.get())
        sys.stdout.flush()
        write_frame(outgoing, answer)


if __name__ == "__main__":
    _serve_pipes()
