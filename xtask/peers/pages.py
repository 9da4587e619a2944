"""Jobs whose pages are looked at in a real browser."""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from playwright.sync_api import Browser, Page, expect
from safetensors.numpy import save_file

# Without these, Chromium calls its makers.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]
PHONE = {"width": 390, "height": 844}
expect.set_options(timeout=60_000)


class Studio:
    """A folder with one job, and the commands that run in it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.processes: list[subprocess.Popen[Any]] = []

    def write(self, trainer: str, **keys: Any) -> None:
        (self.root / "app").mkdir()
        (self.root / "app/train.py").write_text(trainer)
        save_file({"w": np.zeros(3, "f4")}, self.root / "start.safetensors")
        usual = {"name": "test", "model": "start.safetensors", "app": "app"}
        keys = usual | {"trainer": ["python3", "train.py", str(self.root)]} | keys
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        (self.root / "job.toml").write_text("\n".join([*lines, "[evaluate]", 'metric = "accuracy"', 'mode = "max"']))

    def start(self, *arguments: object, **settings: Any) -> subprocess.Popen[Any]:
        programs = Path(os.environ["FEDFERRY_VENV"]) / "bin"
        environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "no_proxy": "*", "TERM": "xterm"}
        command = [str(programs / "fedferry"), *map(str, arguments)]
        self.processes.append(subprocess.Popen(command, cwd=self.root, env=environment, **settings))
        return self.processes[-1]

    def run_watched(self, *flags: str) -> tuple[subprocess.Popen[Any], str]:
        """Starts the job, and returns its process and the address of its page."""
        run = self.start("run", "job.toml", "--out=out", "--monitor=0", *flags, stderr=subprocess.PIPE, text=True)
        assert run.stderr
        return run, re.findall(r"http://\S+", run.stderr.readline())[0]

    def allow(self, rounds: int) -> None:
        for round in range(rounds):
            (self.root / f"allow-{round}").touch()

    def close(self) -> None:
        for process in self.processes:
            process.terminate()
            process.wait(60)


def visit(browser: Browser, url: str, **settings: Any) -> Page:
    """Each address gets a tab of its own, since a live page goes on asking until it is closed."""
    page: Any = browser.new_page(**settings)
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    page.goto(url)
    visited: Page = page
    return visited
