"""A job of two sites on Flower's deployment runtime, under TLS."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil

from bench.common import TARGET
from federation import free_port, listening, until

PROGRAMS = TARGET / "flower/bin"
# Without these, Flower would reach out to the internet.
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "no_proxy": "127.0.0.1",
}

PROJECT = """\
[project]
name = "adder"
version = "1.0.0"
dependencies = []

[tool.flwr.app]
publisher = "fedferry"
components = {{ serverapp = "adder:server", clientapp = "adder:client" }}
config = {{ root = "{root}", model = "{model}", rounds = {rounds} }}
"""

CONNECTION = """\
[superlink]
default = "loopback"
loopback = {{ address = "127.0.0.1:{port}", root-certificates = "{certificate}" }}
"""


def end(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


def run(root: Path, model: Path, rounds: int) -> Path:
    """Returns the final model's file."""
    port, certificate, key = free_port(), root / "cert.pem", root / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], capture_output=True, check=True)
    shutil.copytree(Path(__file__).with_name("flower_app"), root / "app")
    (root / "app/pyproject.toml").write_text(PROJECT.format(root=root, model=model, rounds=rounds))
    (root / "cli").mkdir()
    (root / "cli/config.toml").write_text(CONNECTION.format(port=port, certificate=certificate))

    with contextlib.ExitStack() as stack:

        def launch(name: str, program: str, *arguments: object) -> psutil.Popen:
            own = {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}", "FLWR_HOME": str(root / name)}
            log = stack.enter_context((root / f"{name}.log").open("w"))
            command = [str(word) for word in [PROGRAMS / program, *arguments]]
            process = psutil.Popen(command, cwd=root, env=os.environ | OFFLINE | own, stdout=log, stderr=log)
            stack.callback(end, process)
            return process

        def serve(name: str, program: str, own_port: int, *arguments: object) -> None:
            launch(name, program, "--host", "127.0.0.1", "--port", own_port, *arguments)
            until(f"Flower's {name} listens", lambda: listening(own_port))

        tls = ["--ssl-ca-certfile", certificate, "--ssl-certfile", certificate, "--ssl-keyfile", key]
        serve("server", "flower-superlink", port, *tls, "--disable-runtime-dependency-installation")
        for number in (1, 2):
            upstream = ["--superlink", f"127.0.0.1:{port}", "--root-certificates", certificate]
            serve(f"site-{number}", "flower-supernode", free_port(), *upstream, f"--node-config=number={number}")
        launch("cli", "flwr", "run", root / "app", "loopback", "--stream").wait(1800)
    if not (root / "final").exists():
        raise RuntimeError(f"Flower's job has failed: {(root / 'cli.log').read_text()[-2000:]}")
    return root / "final"
