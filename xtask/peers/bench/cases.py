"""The sending and receiving side of what NVFlare and gloo are measured on."""

from __future__ import annotations

import datetime
import os
import queue
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from nvflare.apis.analytix import AnalyticsDataType
from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.utils.decomposers import flare_decomposers
from nvflare.app_common.metrics_exchange import metrics_sender
from nvflare.app_common.resource_managers.list_resource_manager import ListResourceManager
from nvflare.app_opt.pt.decomposers import TensorDecomposer
from nvflare.app_opt.tensor_stream.producer import TensorProducer
from nvflare.app_opt.tensor_stream.receiver import TensorReceiver
from nvflare.app_opt.tensor_stream.types import TENSORS_CHANNEL, TensorTopics
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.defs import CellChannel, MessageHeaderKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.message import Message
from nvflare.fuel.utils import fobs
from nvflare.private.aux_runner import AuxMsgTarget, AuxRunner
from nvflare.private.stream_runner import ObjectStreamer
from safetensors.torch import load_file

from bench.sides import HOST, Side, digest_tensors, percentiles_ms

CHANNEL = "baseline"
DIRECT_CHANNEL = CellChannel.CLIENT_MAIN  # requests on this channel bypass the streaming layer
SERVER, SITE = "server", "site-1"
TLS_SCHEMES = ("stcp", "https", "grpcs")
PING = bytes(100)
MESSAGES = 2000


def site_names(count: int) -> list[str]:
    return [f"site-{rank}" for rank in range(1, count + 1)]


def wait_until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("condition not met in time")
        time.sleep(0.01)


def check(reply: Message) -> Message:
    code = reply.get_header(MessageHeaderKey.RETURN_CODE)
    if code != ReturnCode.OK:
        raise RuntimeError(f"request failed: {code}")
    return reply


def connect(side: Side) -> Cell:
    """Start this side's cell (the sender listens) and return it once every link is up."""
    flare_decomposers.register()
    fobs.register(TensorDecomposer)
    name, role = (f"site-{side.rank}", "client") if side.rank else (SERVER, "server")
    secure = side.scheme in TLS_SCHEMES
    files = {"ca_cert": "ca.crt", f"{role}_cert": f"{name}.crt", f"{role}_key": f"{name}.key"}
    credentials = {key: str(side.workdir / file) for key, file in files.items()} if secure else {}
    host = "localhost" if side.scheme == "grpcs" else HOST  # gRPC checks the name in the certificate
    port = side.port
    cell = Cell(name, f"{side.scheme}://{host}:{port}", secure=secure, credentials=credentials)
    for channel in (CHANNEL, DIRECT_CHANNEL):
        cell.register_request_cb(channel=channel, topic="ping", cb=lambda m: make_reply(ReturnCode.OK, body=m.payload))
    if side.rank == 0:
        cell.start()
        time.sleep(0.3)  # the listener binds in the background
    side.sync()
    if side.rank:
        cell.start()
    peers = [SERVER] if side.rank else site_names(side.receivers)
    wait_until(lambda: all(cell.is_cell_connected(peer) for peer in peers), 30)
    return cell


def ping(cell: Cell, channel: str, timeout: float) -> float:
    start = time.perf_counter()
    request = Message(payload=PING)
    reply = check(cell.send_request(channel=channel, topic="ping", target=SITE, request=request, timeout=timeout))
    elapsed = time.perf_counter() - start
    if bytes(reply.payload) != PING:
        raise RuntimeError("the echo differs from the request")
    return elapsed


def load_model(side: Side) -> dict[str, torch.Tensor]:
    """Load the model into ordinary memory, as a trainer holds it, and note its size and digest."""
    tensors = {name: tensor.clone() for name, tensor in load_file(side.model).items()}
    side.report.update(bytes=sum(t.nbytes for t in tensors.values()), digest=digest_tensors(tensors))
    return tensors


def send_tensors(side: Side, with_pings: bool = False) -> None:
    cell, request = connect(side), Message(payload=load_model(side))
    latencies: list[float] = []
    done = threading.Event()

    def keep_pinging() -> None:
        while not done.wait(0.005):
            latencies.append(ping(cell, DIRECT_CHANNEL, side.timeout))

    pinger = threading.Thread(target=keep_pinging, daemon=True)
    with side.timed():
        if with_pings:
            pinger.start()
        replies = cell.broadcast_request(
            channel=CHANNEL, topic="model", targets=site_names(side.receivers), request=request, timeout=side.timeout
        )
        done.set()
    for reply in replies.values():
        check(reply)
    if with_pings:
        pinger.join()
        side.report["extra"] = {"pings": len(latencies), **percentiles_ms(latencies)}


def receive_tensors(side: Side) -> None:
    cell = connect(side)
    inbox: queue.Queue[Any] = queue.Queue()

    def accept(request: Message) -> Message:
        inbox.put(request.payload)
        return make_reply(ReturnCode.OK)

    cell.register_request_cb(channel=CHANNEL, topic="model", cb=accept)
    with side.timed():
        tensors = inbox.get(timeout=side.timeout)
    side.report["digest"] = digest_tensors(tensors)


def object_streamer(side: Side) -> tuple[ObjectStreamer, FLContextManager]:
    """Wire NVFlare's object streamer to a bare cell, standing in for a job's engine."""
    cell = connect(side)
    engine = SimpleNamespace(get_cell=lambda: cell)
    contexts = FLContextManager(engine=engine, identity_name=cell.get_fqcn(), job_id="baseline")
    runner = AuxRunner(engine)

    def dispatch(request: Message) -> Message:
        reply = runner.dispatch(request.get_header(MessageHeaderKey.TOPIC), request.payload, contexts.new_context())
        return make_reply(ReturnCode.OK, body=reply)

    cell.register_request_cb(channel=CellChannel.AUX_COMMUNICATION, topic="*", cb=dispatch)
    return ObjectStreamer(runner), contexts


def send_tensor_stream(side: Side) -> None:
    streamer, contexts = object_streamer(side)
    context, tensors = contexts.new_context(), load_model(side)
    context.set_peer_context(FLContextManager(identity_name=SITE).new_context())
    targets = [AuxMsgTarget(SITE, SITE, job_scoped=False)]
    with side.timed():
        producer = TensorProducer(tensors, "task", float(side.timeout))
        streamer.stream(TENSORS_CHANNEL, TensorTopics.TASK_DATA, {}, targets, producer, context)


def receive_tensor_stream(side: Side) -> None:
    receiver = TensorReceiver(object_streamer(side)[0], FLContextKey.TASK_DATA)
    with side.timed():
        receiver.wait_for_tensors("task", SERVER, side.timeout)
    side.report["digest"] = digest_tensors(receiver.tensors["task"])


def join_gloo(side: Side) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store, timeout = (side.workdir / "gloo").as_uri(), datetime.timedelta(seconds=side.timeout)
    dist.init_process_group("gloo", init_method=store, rank=side.rank, world_size=2, timeout=timeout)


def send_gloo(side: Side) -> None:
    join_gloo(side)
    tensors = load_model(side)
    dist.send_object_list([[(name, t.shape, t.dtype) for name, t in tensors.items()]], dst=1)
    with side.timed():
        for work in [dist.isend(tensor, dst=1) for tensor in tensors.values()]:
            work.wait()


def receive_gloo(side: Side) -> None:
    """Receive with the layout known beforehand, into new tensors."""
    join_gloo(side)
    box: list[Any] = [None]
    dist.recv_object_list(box, src=0)
    with side.timed():
        tensors = {name: torch.empty(shape, dtype=dtype) for name, shape, dtype in box[0]}
        for work in [dist.irecv(tensor, src=0) for tensor in tensors.values()]:
            work.wait()
    side.report["digest"] = digest_tensors(tensors)


def send_requests(side: Side, channel: str) -> None:
    cell = connect(side)
    side.sync()
    for _ in range(50):
        ping(cell, channel, side.timeout)
    with side.timed():
        latencies = [ping(cell, channel, side.timeout) for _ in range(MESSAGES)]
    side.report.update(count=MESSAGES, extra=percentiles_ms(latencies))


def answer_requests(side: Side) -> None:
    connect(side)
    side.sync()
    with side.timed():
        pass


def send_metrics(side: Side) -> None:
    side.sync()
    url = f"tcp://{HOST}:{side.port}"
    sender = metrics_sender.MetricsSender({"connect_url": url, "receiver_fqcn": SERVER, "client_fqcn": f"{SERVER}.job"})
    sender.init(rank=0)
    latencies = []
    with side.timed():
        for step in range(MESSAGES):
            start = time.perf_counter()
            sender.add("loss", float(step), AnalyticsDataType.SCALAR, global_step=step)
            latencies.append(time.perf_counter() - start)
    side.report.update(count=MESSAGES, digest=[float(n) for n in range(MESSAGES)], extra=percentiles_ms(latencies))


def receive_metrics(side: Side) -> None:
    """Acknowledge each metric and do nothing else, so the rate is an upper bound for a real relay."""
    values: list[float] = []

    def accept(request: Message) -> Message:
        values.append(request.payload["data"]["track_value"])
        return make_reply(ReturnCode.OK)

    cell = Cell(SERVER, f"tcp://{HOST}:{side.port}", secure=False, credentials={})
    cell.core_cell.register_request_cb(metrics_sender.CHANNEL, metrics_sender.TOPIC_LOG, accept)
    cell.start()
    side.sync()
    with side.timed():
        pass
    side.report["digest"] = values


def cycle_resources(side: Side) -> None:
    manager, need, cycles = ListResourceManager({"gpu": list(range(8))}), {"gpu": 1}, 10_000
    context = FLContextManager(identity_name=SITE).new_context()
    with side.timed():
        for _ in range(cycles):
            _, token = manager.check_resources(need, context)
            manager.free_resources(manager.allocate_resources(need, token, context), token, context)
    side.report["count"] = cycles
