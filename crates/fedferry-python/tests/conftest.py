"""The tests use the wheel as a user has it: FEDFERRY_VENV is an environment with nothing else but NumPy."""

import json
import os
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
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
        (self.path / "job.toml").write_text("\n".join([*lines, tables]))

    def run(self, script, ok=True, warnings=0, **keys):
        """Runs a job whose trainer is `script`. Its own assertions count, even those after its last task."""
        self.job(script, **keys)
        result = self.fedferry("run", "job.toml", ok=ok)
        assert not ok or self.log.count("warning") == warnings, self.log
        return result

    def metrics(self, result):
        return [json.loads(line) for line in Path(result["metrics"]).read_text().splitlines()]


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path / "Données du site")
