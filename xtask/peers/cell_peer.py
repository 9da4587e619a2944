#!/usr/bin/env python3
"""Run one real NVFlare 2.9.0 cell on loopback, as the other side of a conformance test.

    cell_peer.py certs DIR NAME ...     # writes ca.crt, NAME.crt and NAME.key, valid for a day
    cell_peer.py run NAME PORT [--scheme tcp] [--certs DIR] [--torch]

Needs nvflare==2.9.0, numpy and safetensors; --torch also needs torch. The cell named `server`
listens, and forwards between the cells that dial it. Any other name dials a cell named `server`.
The schemes stcp, https and grpcs use mutual TLS and need --certs. NVFlare's own settings come from
the environment, for example NVFLARE_STREAMING_CHUNK_SIZE=1024. The cell stops when stdin closes.

What it answers, as channel/topic:

    task/echo       plain request; the reply has the same payload (decoded, then encoded again)
    peer/echo       the same over streams. Both also return the request's application headers
    peer/blob       a bare blob, no reply
    peer/tensors    streamed request: a map of arrays or, with --torch, tensors, inline or by
                    reference; the reply is the list that the `tensors` event shows

Commands, one JSON line each on stdin, run in order. A dialer first waits for its link. All take the
optional "headers" (a map) and "secure" (end-to-end encryption), and use the same channels and topics.

    {"do": "echo", "to": NAME, "size": 100, "streamed": false}
    {"do": "blob", "to": NAME, "path": FILE, "reliable": false}
    {"do": "batch", "to": NAME, "count": 3}     # the numbers from 0, one-way on task/number, sent as a batch
    {"do": "tensors", "to": NAME, "path": FILE.safetensors, "numpy": false, "inline": false}

Events, one JSON line each on stdout, named by the field "event". Logs go to stderr.

    ready           the first: the port is open, or dialing has begun
    connected       peer, hello (its HELLO or READY map, without endpoint_name)
    disconnected    peer; not shown for a peer that said bye first
    echo            origin, headers
    blob            origin, headers, bytes, sha256
    tensors         origin, headers, tensors: [{name, dtype, shape, bytes, sha256}].
                    The keys of nested maps are joined with "/"
    done, failed    the end of a command: do, and what was sent or the error

A blob that is not reliable is `done` once it is written, which does not mean that it arrived.
The exit status is 1 if a command failed. Example:

    sleep 60 | cell_peer.py run server 21000 &
    echo '{"do": "echo", "to": "server"}' | cell_peer.py run site-1 21000
"""

from __future__ import annotations

import argparse
import datetime
import hashlib
import json
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors
import safetensors.numpy
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from nvflare.apis.utils.decomposers import flare_decomposers
from nvflare.app_common.decomposers import common_decomposers
from nvflare.fuel.f3.cellnet.cell import Cell
from nvflare.fuel.f3.cellnet.core_cell import CellAgent
from nvflare.fuel.f3.cellnet.defs import MessageHeaderKey, ReturnCode
from nvflare.fuel.f3.cellnet.utils import make_reply
from nvflare.fuel.f3.message import Message
from nvflare.fuel.f3.streaming.stream_types import StreamFuture
from nvflare.fuel.utils import fobs

Report = dict[str, Any]

HOST = "127.0.0.1"
SERVER = "server"
PLAIN_CHANNEL, STREAMED_CHANNEL = "task", "peer"
CLEAR_SCHEMES, TLS_SCHEMES = ("tcp", "http", "grpc"), ("stcp", "https", "grpcs")


class Events:
    """JSON lines on the real stdout. Whatever else is printed goes to stderr."""

    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "w")
        self.lock = threading.RLock()
        os.dup2(2, 1)

    def emit(self, event: str, **fields: Any) -> None:
        with self.lock:
            print(json.dumps({"event": event, **fields}, default=repr), file=self._out, flush=True)


def describe_bytes(data: bytes) -> Report:
    return {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def describe_tensors(values: Mapping[str, Any], prefix: str = "") -> Iterator[Report]:
    """Describe each array or tensor in a nested map, in name order, and skip other values."""
    for key in sorted(values):
        value = values[key]
        if isinstance(value, Mapping):
            yield from describe_tensors(value, f"{prefix}{key}/")
        elif file := as_safetensors(value):
            [(_, view)] = safetensors.deserialize(file)
            yield {"name": prefix + key, "dtype": view["dtype"], "shape": view["shape"], **describe_bytes(view["data"])}


def as_safetensors(value: Any) -> bytes | None:
    if isinstance(value, np.ndarray):
        return bytes(safetensors.numpy.save({"t": np.asarray(value, order="C")}))
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        from safetensors.torch import save

        return bytes(save({"t": value.contiguous()}))
    return None


def application_headers(headers: Mapping[str, Any]) -> Report:
    return {key: value for key, value in headers.items() if not key.startswith(("cn__", "sm__"))}


def describe_sender(headers: Mapping[str, Any]) -> Report:
    return {"origin": headers[MessageHeaderKey.ORIGIN], "headers": application_headers(headers)}


def is_listening(port: int) -> bool:
    sockets = psutil.Process().net_connections("tcp")
    return any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets)


class Peer:
    """A cell with the handlers and commands listed above."""

    def __init__(self, cell: Cell, events: Events, timeout: float) -> None:
        self._cell, self._events, self._timeout = cell, events, timeout
        cell.core_cell.set_cell_connected_cb(self._on_connected)
        cell.core_cell.set_cell_disconnected_cb(lambda link: events.emit("disconnected", peer=link.get_fqcn()))
        cell.register_request_cb(channel=PLAIN_CHANNEL, topic="echo", cb=self._on_echo)
        cell.register_request_cb(channel=STREAMED_CHANNEL, topic="echo", cb=self._on_echo)
        cell.register_request_cb(channel=STREAMED_CHANNEL, topic="tensors", cb=self._on_tensors)
        cell.register_blob_cb(STREAMED_CHANNEL, "blob", self._on_blob)

    def start(self, port: int) -> None:
        with self._events.lock:  # keeps `ready` ahead of `connected`
            self._cell.start()
            if self._cell.get_fqcn() == SERVER:
                self._wait_until(lambda: is_listening(port), f"port {port} did not open")
            self._events.emit("ready", name=self._cell.get_fqcn(), port=port)

    def run_command(self, line: str) -> bool:
        """Run one command and say whether it succeeded."""
        actions: dict[str, Callable[..., Report]] = {
            "echo": self._send_echo,
            "blob": self._send_blob,
            "batch": self._send_batch,
            "tensors": self._send_tensors,
        }
        verb = None
        try:
            command = json.loads(line)
            verb = command.pop("do")
            self._wait_until(self._cell.is_backbone_ready, f"no link to {SERVER}")
            message = Message(headers=command.pop("headers", {}))
            result = actions[verb](message, **command)
        except Exception as error:
            self._events.emit("failed", do=verb, error=repr(error))
            return False
        self._events.emit("done", do=verb, **result)
        return True

    def _on_connected(self, link: CellAgent) -> None:
        self._events.emit("connected", peer=link.get_fqcn(), hello=link.endpoint.properties)

    def _on_echo(self, request: Message) -> Message:
        self._events.emit("echo", **describe_sender(request.headers))
        reply = make_reply(ReturnCode.OK, body=request.payload)
        reply.add_headers(application_headers(request.headers))
        return reply

    def _on_blob(self, future: StreamFuture) -> None:
        self._events.emit("blob", **describe_sender(future.headers), **describe_bytes(future.result()))

    def _on_tensors(self, request: Message) -> Message:
        tensors = list(describe_tensors(request.payload))
        self._events.emit("tensors", **describe_sender(request.headers), tensors=tensors)
        return make_reply(ReturnCode.OK, body=tensors)

    def _send_echo(
        self, message: Message, to: str, size: int = 100, streamed: bool = False, secure: bool = False
    ) -> Report:
        message.payload = sent = random.Random(size).randbytes(size)
        reply = self._request(STREAMED_CHANNEL if streamed else PLAIN_CHANNEL, "echo", to, message, secure=secure)
        if bytes(reply.payload or b"") != sent:
            raise RuntimeError("the echo differs from the request")
        return {"headers": application_headers(reply.headers), **describe_bytes(sent)}

    def _send_blob(self, message: Message, to: str, path: str, reliable: bool = False, secure: bool = False) -> Report:
        message.payload = sent = Path(path).read_bytes()
        self._cell.send_blob(STREAMED_CHANNEL, "blob", to, message, secure, reliable=reliable).result(self._timeout)
        return describe_bytes(sent)

    def _send_batch(self, message: Message, to: str, count: int) -> Report:
        for number in range(count):
            self._cell.core_cell.queue_message(PLAIN_CHANNEL, "number", to, Message(dict(message.headers), number))
        return {}

    def _send_tensors(
        self, message: Message, to: str, path: str, numpy: bool = False, inline: bool = False, secure: bool = False
    ) -> Report:
        if not numpy and "torch" not in sys.modules:
            raise RuntimeError('sending torch tensors needs --torch; or say "numpy": true')
        with safetensors.safe_open(path, "np" if numpy else "pt") as file:
            message.payload = sent = {name: file.get_tensor(name) for name in file.keys()}
        encoding = {"native": inline}
        reply = self._request(STREAMED_CHANNEL, "tensors", to, message, secure=secure, fobs_ctx_props=encoding)
        return {"tensors": list(describe_tensors(sent)), "reply": reply.payload}

    def _request(self, channel: str, topic: str, to: str, request: Message, **options: Any) -> Message:
        reply = self._cell.send_request(
            channel=channel, topic=topic, target=to, request=request, timeout=self._timeout, **options
        )
        code = reply.get_header(MessageHeaderKey.RETURN_CODE, ReturnCode.OK)
        if code != ReturnCode.OK:
            raise RuntimeError(f"{code}: {reply.get_header(MessageHeaderKey.ERROR, '')}")
        return reply

    def _wait_until(self, condition: Callable[[], bool], failure: str) -> None:
        deadline = time.monotonic() + self._timeout
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(failure)
            time.sleep(0.01)


def write_certificates(folder: Path, names: list[str]) -> None:
    """Write a throwaway root (ca.crt) and NAME.crt and NAME.key for each name, valid for a day."""

    def subject(name: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])

    pem, now = serialization.Encoding.PEM, datetime.datetime.now(datetime.UTC)
    root_key = rsa.generate_private_key(65537, 2048)
    for name in ["ca", *names]:
        key = root_key if name == "ca" else rsa.generate_private_key(65537, 2048)
        builder = (
            x509.CertificateBuilder()
            .subject_name(subject(name))
            .issuer_name(subject("ca"))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - datetime.timedelta(minutes=5))
            .not_valid_after(now + datetime.timedelta(days=1))
            .add_extension(x509.BasicConstraints(ca=name == "ca", path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(name), x509.DNSName("localhost")]), False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(root_key.public_key()), False)
        )
        if name == "ca":  # NVFlare refuses a root without key usage: signatures, certificates and CRLs
            usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
            builder = builder.add_extension(usage, critical=True)
        certificate = builder.sign(root_key, hashes.SHA256())
        (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
        if name != "ca":
            encoded = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            (folder / f"{name}.key").write_bytes(encoded)


def register_types(with_torch: bool) -> None:
    flare_decomposers.register()
    common_decomposers.register()
    if with_torch:
        from nvflare.app_opt.pt.decomposers import TensorDecomposer

        fobs.register(TensorDecomposer)


def make_cell(name: str, scheme: str, port: int, certs: Path | None) -> Cell:
    files = {"ca_cert": "ca.crt"}
    for role in ("server", "client"):  # left unset, a role would get the server.crt that lies beside ca.crt
        files |= {f"{role}_cert": f"{name}.crt", f"{role}_key": f"{name}.key"}
    credentials = {key: str(certs / file) for key, file in files.items()} if certs else {}
    host = "localhost" if scheme == "grpcs" else HOST  # gRPC checks the name in the certificate
    return Cell(name, f"{scheme}://{host}:{port}", secure=bool(certs), credentials=credentials)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    verbs = parser.add_subparsers(dest="verb", required=True)
    certs = verbs.add_parser("certs")
    certs.add_argument("folder", type=Path)
    certs.add_argument("names", nargs="+")
    run = verbs.add_parser("run")
    run.add_argument("name")
    run.add_argument("port", type=int)
    run.add_argument("--scheme", choices=CLEAR_SCHEMES + TLS_SCHEMES, default="tcp")
    run.add_argument("--certs", type=Path, help="a folder written by `certs`")
    run.add_argument("--torch", action="store_true", help="accept and send torch tensors")
    run.add_argument("--timeout", type=float, default=30.0, help="seconds for each wait (default 30)")
    arguments = parser.parse_args()
    if arguments.verb == "run" and (arguments.scheme in TLS_SCHEMES) != bool(arguments.certs):
        parser.error(f"--certs goes with {', '.join(TLS_SCHEMES)}, and only with those")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if arguments.verb == "certs":
        arguments.folder.mkdir(parents=True, exist_ok=True)
        write_certificates(arguments.folder, arguments.names)
        return
    events = Events()
    register_types(arguments.torch)
    cell = make_cell(arguments.name, arguments.scheme, arguments.port, arguments.certs)
    peer = Peer(cell, events, arguments.timeout)
    succeeded = False
    try:
        peer.start(arguments.port)
        outcomes = [peer.run_command(line) for line in sys.stdin if line.strip()]
        cell.stop()
        succeeded = all(outcomes)
    except Exception as error:
        events.emit("failed", do="run", error=repr(error))
    finally:
        os._exit(0 if succeeded else 1)  # NVFlare's worker threads would keep the process alive


if __name__ == "__main__":
    main()
