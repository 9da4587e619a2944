"""`fedferry.client` in real jobs."""

import re
import subprocess
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

START = np.arange(6).reshape(2, 3)


def nvflare_script():
    """The script that NVFlare's own worker runs in the other tests, with only its imports changed."""
    source = (Path(__file__).parents[3] / "xtask/peers/jobs.py").read_text()
    return re.search(r'TRAIN_SCRIPT = """\\\n(.*?)"""', source, re.DOTALL)[1].replace("nvflare", "fedferry")


def curve(result, site, tag):
    events = EventAccumulator(str(Path(result["model"]).parent / "tb_events" / site), {"scalars": 0}).Reload()
    return [(point.step, point.value) for point in events.Scalars(tag)]


def test_an_nvflare_script_gives_the_known_answer_and_tensorboard_has_its_curves(place):
    for rounds in [1, 2]:
        place.job(nvflare_script(), sites=["site-1", "site-2"], rounds=rounds)
        result = place.fedferry("run", "job.toml", "--out", "out")
    np.testing.assert_allclose(load_file(result["model"])["w"], START + 10 / 3, rtol=1e-6)
    assert [curve(result, f"site-{n}", "loss") for n in (1, 2)] == [[(0, 1), (1, 0.5)], [(0, 2), (1, 1)]]
    assert re.search(r"round 1 \(2 of 2\): 2 sites, [\d.]+ s, 48 B out, 48 B in, loss 0.75", place.log), place.log


def test_a_new_job_works_and_learns(place):
    place.fedferry("new", "my job")
    losses = [point["value"] for point in place.metrics(place.fedferry("run", "my job/job.toml"))]
    assert losses[-1] < losses[0] / 20
    assert "job.toml exists already" in place.fedferry("new", "my job", ok=False)["error"]


def test_the_calls_that_scripts_rely_on(place):
    script = """
    def fails(call, words):
        try:
            call()
        except Exception as error:
            assert words in str(error), error
        else:
            assert False, words

    writer = SummaryWriter()
    fails(lambda: writer.add_scalar("early", 1), "init() first")
    flare.init(), flare.init()
    fails(lambda: flare.send(flare.FLModel(params={})), "call receive() before")
    assert flare.system_info() == {"site_name": "site-1", "job_id": flare.get_job_id()}
    for number in range(2):
        assert flare.is_running() and flare.is_running() and flare.receive() is flare.receive(0)
        assert (flare.is_train(), flare.is_evaluate(), flare.is_submit_model()) == (True, False, False)
        assert (flare.receive().current_round, flare.receive().total_rounds) == (number, 2)
        wrong = {"neither": None, "pass a dict": [1], "is a str": {"w": "x"}, "<U1": {"w": np.array("x")}}
        for words, params in wrong.items():
            fails(lambda: flare.send(flare.FLModel(params=params)), words)
        fails(lambda: writer.add_scalar("loss", np.ones(2)), "must be a number")
        fails(lambda: writer.add_scalar("loss", 1, -1), "negative")
        flare.send(flare.FLModel("DIFF", {"w": np.ones((2, 3), "f4")}, metrics={"accuracy": np.float32(0.5)}))
    assert not flare.is_running() and flare.receive() is None
    flare.log("note", "done", flare.AnalyticsDataType.TEXT, global_step=np.int64(3))
    flare.shutdown(), flare.shutdown(), writer.add_scalar("late", 1)
    """
    result = place.run(script, rounds=2, warnings=1)
    assert (load_file(result["model"])["w"] == START + 2).all()
    logged = [(point["tag"], point["value"], point["step"]) for point in place.metrics(result)]
    assert logged == [("accuracy", 0.5, 0), ("accuracy", 0.5, 1), ("note", "done", 3)]


def test_a_forking_loader_does_no_harm_and_any_number_is_flushed_at_exit(place):
    script = """
    import torch
    flare.init()
    writer = SummaryWriter()
    while model := flare.receive():
        noisy = lambda _: writer.add_scalar("from a worker", 1)
        assert sum(torch.utils.data.DataLoader(range(8), num_workers=2, worker_init_fn=noisy)) == 28
        if os.fork() == 0:
            sys.exit()  # with every exit handler
        os.wait()
        flare.send(model)
    half = torch.tensor(0.5, requires_grad=True)
    for step in range(2000):
        writer.add_scalar("x", [0.5, np.float16(0.5), np.array(0.5), half, half[None].bfloat16()][step % 5], step)
    writer.add_scalars("y", {"a": half, "b": 1}, torch.tensor(9))
    """
    result = place.run(script, rounds=2, format="pytorch")
    assert curve(result, "site-1", "x") == [(step, 0.5) for step in range(2000)]
    assert (curve(result, "site-1", "y/a"), len(place.metrics(result))) == ([(9, 0.5)], 2001)


def test_under_torchrun_rank_0_speaks_for_the_site(place):
    script = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    flare.init()
    while True:
        shared = [flare.receive()]
        dist.broadcast_object_list(shared)
        if shared[0] is None:
            break
        SummaryWriter().add_scalar("rank", dist.get_rank())
        mine = shared[0].params["w"] + dist.get_rank()
        dist.all_reduce(mine)
        flare.send(flare.FLModel(params={"w": mine}))
    dist.destroy_process_group()
    """
    torchrun = ["python3", "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    place.env["GLOO_SOCKET_IFNAME"] = "lo"
    result = place.run(
        script, format="pytorch", trainer=[*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    )
    assert (load_file(result["model"])["w"] == 2 * START + 1).all()
    assert [point["value"] for point in place.metrics(result)] == [0]


def test_waiting_frees_the_gil_and_notices_ctrl_c(place):
    script = """
    import signal, threading, time
    flare.init()
    go_on = os.environ["PLACE"] + "/go on"
    model = flare.receive()
    if flare.get_site_name() == "site-2":
        while not os.path.exists(go_on):
            time.sleep(0.02)
    flare.send(model)
    if flare.get_site_name() == "site-1":
        assert flare.receive(timeout=0.01) is None
        try:
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            flare.receive()
        except KeyboardInterrupt:
            open(go_on, "w")
    assert not flare.is_running()
    """
    assert place.run(script, sites=["site-1", "site-2"])["rounds"][0]["sites"] == ["site-1", "site-2"]


def test_heartbeats_go_on_while_a_step_holds_the_gil_past_the_limit_of_silence(place):
    script = """
    import ctypes
    flare.init()
    model = flare.receive()
    ctypes.PyDLL(None).sleep(17)
    flare.send(model)
    """
    place.job(script)
    assert place.fedferry("run", "job.toml", "--limit", "idle=15")["rounds"][0]["seconds"] > 15


def test_a_failure_shows_its_site_status_and_traceback(place):
    script = "flare.init(); flare.receive(); print('loading'); {}['patient 7']"
    error = place.run(script, ok=False)["error"]
    assert "site-1: the trainer exited with status 1" in error and "KeyError: 'patient 7'" in error
    assert (place.path / "runs/test/logs/site-1.trainer.log").read_text().startswith("loading\nTraceback")
    assert "killed by signal 11" in place.run("flare.init(); os.kill(os.getpid(), 11)", ok=False)["error"]


def test_outside_a_job_init_says_what_to_do(place):
    script = "import fedferry.client as flare; flare.init()"
    ended = subprocess.run([place.bin / "python", "-c", script], capture_output=True, text=True, env=place.env)
    assert "fedferry.Error" in ended.stderr and "fedferry run JOB.toml" in ended.stderr


def test_whatever_is_wrong_with_an_update_costs_its_site_that_round_and_no_more(place):
    script = """
    from fedferry import _tensors
    save = _tensors.save
    flare.init()
    while flare.is_running():
        model = flare.receive()
        good = {"params": {"w": model.params["w"] + 1}}
        wrong = [
            good | {"meta": {"NUM_STEPS_CURRENT_ROUND": 1e308}},
            good | {"meta": {"NUM_STEPS_CURRENT_ROUND": "many"}},
            {"params": {"w": np.zeros(1_000_000, "f4")}},
            {"metrics": {"accuracy": 1}},
            good,
            good,
        ]
        is_cut = (flare.get_site_name(), model.current_round) == ("site-2", 4)
        _tensors.save = (lambda path, *_: path.write_text("cut")) if is_cut else save
        flare.send(flare.FLModel(**(good if flare.get_site_name() == "site-1" else wrong[model.current_round])))
    """
    place.job(script, sites=["site-1", "site-2"], rounds=6, min_sites=1)
    result = place.fedferry("run", "job.toml")
    assert [len(round["sites"]) for round in result["rounds"]] == [1, 1, 1, 1, 1, 2], place.log
    np.testing.assert_array_equal(load_file(result["model"])["w"], START + 6)
    causes = re.findall("left out site-2: its update is refused: (.*)", place.log)
    words = ["not 1e308", "is not a number", "[1000000]", "sent no weights", "result is unusable"]
    assert all(word in cause for word, cause in zip(words, causes, strict=True)), causes
