"""Today's program on what an earlier release has stored, whose build is in the folder FEDFERRY_EARLIER."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from federation import free_port, until

SITES = ["site-1", "site-3"]


def waive_approval(folder):
    for site in SITES:
        (folder / f"kits/{site}/local/policy.toml").write_text("approve = false")


def use_trainer(folder, build, name):
    """A trainer in Rust is built anew for each release. Through this link the job's command stays the same."""
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(build / "examples" / name)
    return str(folder / name)


@pytest.mark.earlier_release
def test_what_was_killed_under_that_release_goes_on_under_today_s(tmp_path):
    """Its kits, its sites' journals with a lease each, and its output folder."""
    earlier, today = Path(os.environ["FEDFERRY_EARLIER"]), Path(os.environ["FEDFERRY"]).parent
    settings = {"cwd": tmp_path, "env": os.environ | {"no_proxy": "*", "NO_PROXY": "*"}}
    settings["env"].pop("CUDA_VISIBLE_DEVICES", None)
    provision = ["provision", "kits", "--server", f"127.0.0.1:{free_port()}", "--sites", ",".join(SITES)]
    subprocess.run([earlier / "fedferry", *provision], check=True, **settings)
    waive_approval(tmp_path)
    for path in tmp_path.glob("kits/site-*/local/resources.json"):
        text = path.read_text().replace('"num_of_gpus": 0', '"num_of_gpus": 1')
        path.write_text(text.replace('"ignore_host": false', '"ignore_host": true'))
    start = np.arange(300_000, dtype="f4")
    save_file({"w": start}, tmp_path / "start.safetensors")
    job = {"name": "add", "model": "start.safetensors", "rounds": 60, "sites": SITES, "resources.num_of_gpus": 1}
    job["trainer"] = [use_trainer(tmp_path, earlier, "add_trainer")]
    (tmp_path / "job.toml").write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in job.items()))

    def start_all(build):
        commands = [["serve", "kits/server", "job.toml", "--out", "out"], *(["site", f"kits/{it}"] for it in SITES)]
        return [subprocess.Popen([build / "fedferry", *command], **settings) for command in commands]

    def kill(processes):
        for process in processes:
            process.kill()
            process.wait()

    processes, rounds = start_all(earlier), tmp_path / "out/checkpoint/rounds.jsonl"
    try:
        until("some rounds are done", lambda: rounds.exists() and rounds.read_text().count("\n") > 2)
    finally:
        kill(processes)
    assert not (tmp_path / "out/model.safetensors").exists()
    use_trainer(tmp_path, today, "add_trainer")
    processes = start_all(today)
    try:
        assert processes[0].wait(120) == 0
    finally:
        kill(processes)
    np.testing.assert_array_equal(load_file(tmp_path / "out/model.safetensors")["w"], start + 150)


@pytest.mark.earlier_release
@pytest.mark.parametrize("table", ["[transfer]\nbits = 4", "[secure_aggregation]", "[strategy]\nname = 'fedavgm'"])
def test_a_study_that_was_killed_under_that_release_goes_on_with_its_approval_and_its_state(tmp_path, table):
    earlier, today = Path(os.environ["FEDFERRY_EARLIER"]), Path(os.environ["FEDFERRY"]).parent
    settings = {"cwd": tmp_path, "env": os.environ | {"no_proxy": "*", "NO_PROXY": "*"}}
    sites, rounds = [*SITES, "site-4"], 20
    if not (earlier / "examples/study_trainer").exists():
        pytest.skip("that release had no studies")

    def fedferry(build, *arguments):
        command = [build / "fedferry", "--json", *arguments]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, **settings).stdout)

    def start_all(build):
        commands = [["serve", "kits/server", "job.toml", "--out", "out"], *(["site", f"kits/{it}"] for it in sites)]
        return [subprocess.Popen([build / "fedferry", *command], **settings) for command in commands]

    def kill(processes):
        for process in processes:
            process.kill()
            process.wait()

    fedferry(earlier, "provision", "kits", "--server", f"127.0.0.1:{free_port()}", "--sites", ",".join(sites))
    for site in sites:
        (tmp_path / f"kits/{site}/local/policy.toml").write_text(f"approve = {json.dumps(site == 'site-1')}")
    start = {"w": np.zeros(20_000, "f4"), "half": np.ones(20_000, "f2"), "head": np.zeros(1, "f4")}
    save_file(start, tmp_path / "start.safetensors")
    job = {"name": "add", "model": "start.safetensors", "rounds": rounds, "sites": sites, "config.add": 1}
    job |= {"trainer": [use_trainer(tmp_path, earlier, "study_trainer")], "tensors.local": ["head"]}
    job |= {"config.target": 1e6, "evaluate.metric": "distance", "evaluate.mode": "min"}
    lines = [f"{key} = {json.dumps(value)}" for key, value in job.items()]
    (tmp_path / "job.toml").write_text("\n".join([*lines, table + "\nmomentum = 0" * ("fedavgm" in table)]))

    processes, done = start_all(earlier), tmp_path / "out/checkpoint/rounds.jsonl"
    try:
        until("the app waits", lambda: fedferry(earlier, "review", "kits/site-1")["waiting"])
        fedferry(earlier, "approve", "kits/site-1", fedferry(earlier, "review", "kits/site-1")["waiting"][0]["hash"])
        until("some rounds are done", lambda: done.exists() and done.read_text().count("\n") > 2)
    finally:
        kill(processes)
    assert not (tmp_path / "out/model.safetensors").exists()
    use_trainer(tmp_path, today, "study_trainer")
    processes = start_all(today)
    try:
        assert processes[0].wait(120) == 0
    finally:
        kill(processes)
    for name in ["model", "best_model"]:
        [model] = map(load_file, tmp_path.glob(f"kits/site-1/models/*/{name}.safetensors"))
        assert model["head"] == rounds and (model["half"] == 1).all()
        np.testing.assert_allclose(model["w"], rounds, atol=0.02)


@pytest.mark.earlier_release
def test_that_release_s_python_job_runs_with_today_s_package(tmp_path):
    earlier, installed = Path(os.environ["FEDFERRY_EARLIER"]), Path(os.environ["FEDFERRY_VENV"]) / "bin"
    settings = {"cwd": tmp_path, "check": True, "env": os.environ | {"PATH": f"{installed}:{os.environ['PATH']}"}}
    subprocess.run([earlier / "fedferry", "new", "job"], **settings)
    subprocess.run([installed / "fedferry", "run", "job/job.toml", "--out", "out"], **settings)
    # Its made-up data follows a line, which the starting model is far from.
    losses = [json.loads(line)["value"] for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 10
