"""The tests use the wheel as a user has it: FEDFERRY_VENV is an environment with nothing else but NumPy."""

import json
import os
import socket
import subprocess
import sysconfig
import textwrap
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

PRELUDE = """\
import os, sys, numpy as np
import fedferry, fedferry.client as flare
from fedferry.client.tracking import SummaryWriter
"""
FLOW_PRELUDE = """\
import contextlib, os, numpy as np, fedferry.workflow
job = fedferry.workflow.init()
@contextlib.contextmanager
def refused(words, kind=fedferry.Error):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing has said {words!r}")
"""


class Place:
    """A folder to work in."""

    def __init__(self, path):
        self.path, self.bin = path, Path(os.environ["FEDFERRY_VENV"]) / "bin"
        hidden = ("VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH")
        self.env = {key: value for key, value in os.environ.items() if key not in hidden} | {"PLACE": str(path)}
        path.mkdir()
        save_file({"w": np.arange(6, dtype="f4").reshape(2, 3)}, path / "start.safetensors")

    def start(self, *arguments):
        command, pipe = [self.bin / "fedferry", "--json", *arguments], subprocess.PIPE
        return subprocess.Popen(command, cwd=self.path, env=self.env, stdout=pipe, stderr=pipe, text=True)

    def fedferry(self, *arguments, ok=True):
        printed, self.log = self.start(*arguments).communicate(timeout=240)
        assert json.loads(printed)["ok"] == ok, self.log
        return json.loads(printed)

    def job(self, script, tables="", **keys):
        if keys.get("format") == "pytorch":
            self.env["PYTHONPATH"] = sysconfig.get_path("purelib")
        (self.path / "app").mkdir(exist_ok=True)
        (self.path / "app/train.py").write_text(PRELUDE + textwrap.dedent(script))
        usual = {"name": "test", "model": "start.safetensors", "rounds": 1, "sites": ["site-1"], "app": "app"}
        keys = usual | {"trainer": ["python3", "train.py"]} | keys
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items() if value]
        (self.path / "job.toml").write_text("\n".join([*lines, tables]))

    def run(self, script, ok=True, warnings=0, **keys):
        """Runs a job whose trainer is `script`. Its own assertions count, even those after its last task."""
        self.job(script, **keys)
        result = self.fedferry("run", "job.toml", ok=ok)
        assert not ok or self.log.count("warning") == warnings, self.log
        return result

    def workflow(self, flow, script, tables="", **keys):
        """Writes a job whose workflow is `flow`, which has `job` at hand."""
        self.job(script, tables, workflow=["python3", "flow.py"], **keys)
        (self.path / "app/flow.py").write_text(FLOW_PRELUDE + textwrap.dedent(flow))

    def provision(self, *flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.fedferry("provision", "kits", "--server", f"127.0.0.1:{port}", *flags)

    def python(self, script):
        """Runs a script as a user of the package would, and returns what it has logged."""
        command = [self.bin / "python", "-c", textwrap.dedent(script)]
        ended = subprocess.run(command, cwd=self.path, env=self.env, capture_output=True, text=True, timeout=240)
        assert ended.returncode == 0, ended.stderr
        return ended.stderr

    def metrics(self, result):
        return [json.loads(line) for line in Path(result["metrics"]).read_text().splitlines()]


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path / "Données du site")
