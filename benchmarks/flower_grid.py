"""Flower's own server workflow and client apps in one process, with no Ray and no network.

Import this from a script that runs under a Python with Flower installed. Run by itself, it times
one SecAgg+ sum for secure_sum.py and prints the result as JSON.
"""

import os

# Flower reads these when it is imported.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

import argparse
import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, serde
from flwr.common.secure_aggregation import secaggplus_constants as secagg
from flwr.proto.message_pb2 import Message as WireMessage
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg, Strategy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.supercore.task_identity import TaskIdentity

RUN_ID = SERVER_NODE = 1
FIRST_CLIENT_NODE = 2


@dataclass
class Outcome:
    arrays: list[np.ndarray]
    seconds: float
    uploaded: Counter[int]  # bytes, by client


def run_flower(
    clients: Sequence[NumPyClient],
    strategy: Strategy,
    rounds: int = 1,
    mods: Sequence[Callable] = (),
    fit_workflow: Callable | None = None,
    is_lost: Callable[[int, Message], bool] = lambda client, message: False,
) -> Outcome:
    """Run the clients one after another. `is_lost` says which requests never reach a client."""
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = RUN_ID, SERVER_NODE, 1
    grid = _InProcessGrid(clients, mods, is_lost)
    server = LegacyContext(_new_context(SERVER_NODE), ServerConfig(num_rounds=rounds), strategy)
    started = time.perf_counter()
    DefaultWorkflow(fit_workflow)(grid, server)
    seconds = time.perf_counter() - started
    arrays = server.state.array_records[MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    return Outcome(arrays, seconds, grid.uploaded)


class _InProcessGrid:
    """As much of Flower's Grid as its workflows call. Messages cross as bytes, as ours do."""

    run = SimpleNamespace(run_id=RUN_ID)

    def __init__(
        self,
        clients: Sequence[NumPyClient],
        mods: Sequence[Callable],
        is_lost: Callable[[int, Message], bool],
    ) -> None:
        self.uploaded: Counter[int] = Counter()
        self._is_lost = is_lost
        self._contexts = [_new_context(FIRST_CLIENT_NODE + i) for i in range(len(clients))]
        self._app = ClientApp(
            lambda context: clients[context.node_id - FIRST_CLIENT_NODE].to_client(), list(mods)
        )

    def get_node_ids(self) -> list[int]:
        return [context.node_id for context in self._contexts]

    def send_and_receive(self, messages: Iterable[Message], **_: Any) -> list[Message]:
        replies = []
        for request in messages:
            client = request.metadata.dst_node_id - FIRST_CLIENT_NODE
            if not self._is_lost(client, request):
                raw = _to_bytes(self._app(_from_bytes(_to_bytes(request)), self._contexts[client]))
                self.uploaded[client] += len(raw)
                replies.append(_from_bytes(raw))
        return replies


def _new_context(node: int) -> Context:
    return Context(RUN_ID, node, {}, RecordDict(), {})


def _to_bytes(message: Message) -> bytes:
    return serde.message_to_proto(message).SerializeToString()


def _from_bytes(raw: bytes) -> Message:
    return serde.message_from_proto(WireMessage.FromString(raw))


class _FixedVector(NumPyClient):
    def __init__(self, values: np.ndarray) -> None:
        self.values = values

    def fit(self, parameters: Any, config: Any) -> tuple[list[np.ndarray], int, dict]:
        return [self.values], 1, {}


def time_one_sum(sites: int, size: int, dropouts: int, threshold: int) -> dict[str, float]:
    inputs = np.random.default_rng(0).random((sites, size), np.float32) - 0.5

    def drops_before_upload(client: int, message: Message) -> bool:
        stage = message.content.config_records[secagg.RECORD_KEY_CONFIGS][secagg.Key.STAGE]
        return client < dropouts and stage == secagg.Stage.COLLECT_MASKED_VECTORS

    # The starting model has one value, so that no model download is timed.
    start = ndarrays_to_parameters([np.zeros(1, np.float32)])
    outcome = run_flower(
        [_FixedVector(values) for values in inputs],
        FedAvg(fraction_evaluate=0, initial_parameters=start),
        mods=[secaggplus_mod],
        fit_workflow=SecAggPlusWorkflow(sites, threshold, max_weight=1),
        is_lost=drops_before_upload,
    )
    if not np.allclose(outcome.arrays[0], inputs[dropouts:].mean(axis=0), atol=1e-4):
        raise SystemExit("Flower did not return the survivors' mean.")
    return {"seconds": outcome.seconds, "upload": max(outcome.uploaded.values())}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sites", "size", "dropouts", "threshold"):
        parser.add_argument(name, type=int)
    print(json.dumps(time_one_sum(**vars(parser.parse_args()))))
