"""Jobs that are run and submitted from Python, and a debugger in one."""

import os
import pty
import subprocess
import sysconfig

import pytest

TRAINER = """
flare.init()
while task := flare.receive():
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"top": task.params["w"].max(), "round": -1}), weight=2)
        continue
    SummaryWriter().add_scalar("loss", 0.5, task.current_round)
    flare.send(flare.FLModel(params={"w": task.params["w"] + flare.job_config()["add"]}), weight=2)
"""
TABLES = '[config]\nadd = 1\n[evaluate]\nmetric = "top"\nmode = "max"'
REFUSED = """
import contextlib, fedferry
@contextlib.contextmanager
def refused(*words):
    try:
        yield
    except fedferry.Error as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError(f"nothing has said {words}")
"""


def test_run_returns_rows_for_pandas_and_raises_a_failure(place):
    check = 'assert flare.job_config()["odd"] == ["1", {"a b": [True, "ü\\n"]}, np.inf]'
    place.job(TRAINER + check, TABLES.replace("add = 1", "add = 1\nodd = []"))
    place.env["PYTHONPATH"] = sysconfig.get_path("purelib")
    script = """
import io, numpy, pandas, pathlib
settings = {"rounds": 2, "config.add": numpy.float32(2), "config.odd": ("1", {"a b": [True, "ü\\n"]}, numpy.inf)}
with contextlib.redirect_stderr(io.StringIO()) as shown:
    first = fedferry.run(pathlib.Path("job.toml"), out="-out", set=settings)
assert "round 1 (2 of 2)" in shown.getvalue() and "warning" not in shown.getvalue(), shown.getvalue()
second = fedferry.run("job.toml", "-out", set=settings | {"rounds": 3})
assert (first.best.round, first.best.value, len(second.rounds)) == (1, 9, 3) and second.model.is_absolute()
means = pandas.DataFrame(first.evaluations).query("site.isna()")
assert (list(means["round"]), list(means["top"])) == ([0, 1], [7, 9]), means
assert list(pandas.DataFrame(second.metrics).query("tag == 'loss'")["step"]) == [0, 1, 2]
with refused("roundz"):
    fedferry.run("job.toml", set={"roundz": 1})
with refused("config.add", "None"):
    fedferry.run("job.toml", set={"config.add": None})
with refused("is no key"):
    fedferry.run("job.toml", set={"a b": 1})
with refused("TypeError", "app/train.py"):
    fedferry.run("job.toml", set={"config.add": {}})
"""
    place.python(REFUSED + script)


def test_an_interrupt_stops_a_run_and_all_that_it_has_started(place):
    stalling = """
    import signal, time
    flare.init()
    flare.receive()
    open(os.environ["PLACE"] + "/trainer", "w").write(str(os.getpid()))
    os.kill(int(os.environ["NOTEBOOK"]), signal.SIGINT)
    time.sleep(600)
    """
    place.job(stalling)
    script = """
    import fedferry, os, signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ["NOTEBOOK"] = str(os.getpid())
    try:
        fedferry.run("job.toml")
    except KeyboardInterrupt:
        assert not os.path.exists("/proc/" + open("trainer").read())
    else:
        raise AssertionError
    """
    place.python(script)


FLOW = """
import glob, socket
assert not glob.glob(job.config["kit"] + "/startup/*") and [name for _, name in socket.if_nameindex()] == ["lo"]
x = job.model
for round in range(job.rounds):
    x = job.ask("train", x).mean()
    if round == 2:
        np.ones(job.config["ballast"], "u1")
job.save(x)
"""


def test_a_submitted_workflow_needs_the_policy_and_runs_confined(place):
    place.provision("--sites", "site-1", "--researchers", "ana,ben")
    (place.path / "kits/server/local").mkdir(exist_ok=True)
    (place.path / "kits/server/local/policy.toml").write_text('workflows = ["ana"]')
    place.workflow(FLOW, TRAINER, f"[config]\nadd = 1\nballast = 3_000_000_000\nkit = '{place.path}/kits/server'")
    script = """
import json, pathlib, subprocess, sys, time
def site(*words):
    command = [pathlib.Path(sys.executable).with_name("fedferry"), "--json", words[0], "kits/site-1", *words[1:]]
    return json.loads(subprocess.check_output(command))
with refused("ben", "workflows", "policy.toml"):
    fedferry.connect("kits/ben").submit("job.toml")
server = fedferry.connect("kits/ana")
job = server.submit("job.toml", set={"rounds": 2})
while not (waiting := site("review")["waiting"]):
    time.sleep(0.1)
assert "flow.py" not in str(waiting[0]["files"]), waiting
site("approve", waiting[0]["hash"])
assert server.watch(job).state == "finished" and [it.connected for it in server.sites()] == [True]

server.resume(job.id, set={"rounds": 4})
with refused("flow.py", "workflow-memory"):
    server.watch(job)
flow = pathlib.Path("app/flow.py")
flow.write_text(flow.read_text().replace("round == 2", "False"))
server.resume(job, "job.toml", set={"rounds": 4})
server.watch(job)
fetched = server.fetch(job, "out")
assert (fetched.state, len(fetched.rounds), fetched.model.name) == ("finished", 4, "model.safetensors")

other = server.submit("job.toml", set={"config.add": 2})
assert server.stop(other).state == "stopped"
assert {it.id: it.rounds_done for it in server.jobs()} == {job.id: 4, other.id: 0}
"""
    running = [place.start("serve", "kits/server", "--limit", "workflow-memory=1GiB")]
    try:
        assert any("listening" in line for line in running[0].stderr)
        running.append(place.start("site", "kits/site-1"))
        place.python(REFUSED + script)
    finally:
        for process in running:
            process.terminate()
            print(process.communicate()[1])


@pytest.mark.parametrize("debugged", ["site-1", "workflow"])
def test_a_breakpoint_gets_the_terminal(place, debugged):
    stop = "\nsecret = 6 * 7\nbreakpoint()\npass\n"
    flow = 'job.ask("train", job.model)' + stop * (debugged == "workflow")
    place.workflow(flow, stop * (debugged == "site-1") + TRAINER, "[config]\nadd = 1")
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", place.bin / "fedferry", "run", "job.toml", "--debug", debugged]
    process = subprocess.Popen(command, cwd=place.path, env=place.env, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    for awaited, typed in [(b"(Pdb) ", b"p secret + 1000\n"), (b"1042", b"c\n"), (b"Finished", b"")]:
        while awaited not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, typed)
    assert process.wait(60) == 0
    os.close(ours)
