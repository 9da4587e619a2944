"""A Python trainer at a site whose operator has a policy."""

import json

import pytest
from safetensors.numpy import load_file

TRAINER = """
flare.init()
writer = SummaryWriter()
while model := flare.receive():
    writer.add_scalar("loss", 0.5, global_step=1, note="secret option")
    writer.add_scalar("secret tag", 1.0)
    writer.add_scalars("val_dice", {"liver": 0.9})
    writer.add_scalars("loss", {"secret key": 0.1})
    flare.log("loss", "secret text", "TEXT")
    flare.log("metrics", {"val_auc": 0.7, "secret": 2}, "METRICS", writer="MLFLOW")
    scores = {"loss": np.float32(0.25), "val_names": ["secret"], "val_all": np.arange(3), "secret": 1}
    meta = {"NUM_STEPS_CURRENT_ROUND": np.int64(7), "val_count": 3, "val_who": "secret"}
    flare.send(flare.FLModel(params=model.params, metrics=scores, meta=meta))
print("secret print")
sys.exit(1)
"""


@pytest.fixture
def serve(place):
    """Runs the place's job at a site with this policy."""
    sites = []

    def run(policy, ok=True):
        place.provision("--sites", "site-1")
        local = place.path / "kits/site-1/local"
        (local / "policy.toml").write_text(f"approve = false\n{policy}")
        resources = json.loads((local / "resources.json").read_text())
        (local / "resources.json").write_text(json.dumps(resources | {"allow_log_streaming": True}))
        sites.append(place.start("site", "kits/site-1"))
        return place.fedferry("serve", "kits/server", "job.toml", "--out", "out", ok=ok)

    yield run
    for site in sites:
        site.terminate()
        print(site.communicate()[1])


def test_only_the_numbers_that_the_policy_names_leave(place, serve):
    place.job(TRAINER)
    result = serve('metrics = ["loss", "val_*"]')
    left = [(line["tag"], line["value"]) for line in place.metrics(result)]
    assert left[:3] == [("loss", 0.5), ("val_dice", {"liver": 0.9}), ("metrics", {"val_auc": 0.7})]
    assert [value for _, value in left[3:]] == [0.25] and result["rounds"][0]["weights"] == {"site-1": 7}
    assert "exited with status 1" in place.log and "secret" not in place.log
    assert not any(b"secret" in file.read_bytes() for file in (place.path / "out").rglob("*") if file.is_file())

    [job] = place.fedferry("audit", "kits/site-1")["jobs"]
    assert (job["scores"], job["meta"], job["withheld"]) == (["loss"], ["NUM_STEPS_CURRENT_ROUND", "val_count"], 8)
    withheld = (place.path / "kits/site-1" / job["id"] / "withheld.jsonl").read_text().splitlines()
    assert len(withheld) == 8 and "secret text" in "".join(withheld)


KINDS = """
flare.init()
writer = SummaryWriter()
while model := flare.receive():
    writer.add_scalar("loss", 0.5)
    flare.log("note", "a text", "TEXT")
    flare.log("scan", np.zeros((1, 2, 2), "u1"), "IMAGE")
    scores = {"auc": np.float32(0.25), "risks": np.arange(3), "who": "a name"}
    flare.send(flare.FLModel(params=model.params, metrics=scores, meta={"ids": ["a name"]}), weight=1)
"""


@pytest.mark.parametrize(
    ("policy", "withheld"),
    [
        ("", "ids note risks scan who"),
        ('metric_kinds = ["text"]', "ids risks scan"),
        ('metric_kinds = ["images", "arrays"]', "ids note who"),
        ('metric_kinds = ["text", "images", "arrays"]', ""),
        ('metric_kinds = ["text", "images", "arrays"]\nmetrics = ["loss", "auc", "note"]', "ids risks scan who"),
    ],
)
def test_only_single_numbers_leave_unless_the_policy_lists_more(place, serve, policy, withheld):
    place.job(KINDS)
    result = serve(policy)
    lines = [line for file in place.path.glob("kits/site-1/*/withheld.jsonl") for line in file.read_text().splitlines()]
    assert sorted(json.loads(line)["tag"] for line in lines) == withheld.split()
    left = {line["tag"].split("/")[-1] for line in place.metrics(result)}
    assert left == {"loss", "auc", "note", "scan", "risks", "who"} - set(withheld.split())


def test_run_withholds_nothing_and_says_once_what_a_real_site_would(place):
    place.job(KINDS, rounds=2)
    result = place.fedferry("run", "job.toml", "--out", "out")
    assert {"note", "scan"} < {line["tag"] for line in place.metrics(result)}
    [line] = [line for line in place.log.splitlines() if "a real site" in line]
    assert '"ids", "note", "risks", "scan", "who"' in line and 'metric_kinds = ["text", "images", "arrays"]' in line


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ('{"embeddings": np.arange(1000.0)}', 'the tensor "embeddings", which the starting model lacks'),
        ('{"w": np.arange(1000.0)}', '"w" has the shape [1000]'),
        ('{"w": model.params["w"].astype("i8")}', '"w" has the dtype I64'),
    ],
)
def test_a_tensor_that_the_model_has_no_place_for_stays_at_the_site(place, serve, change, words):
    place.job(
        f"flare.init()\nwhile model := flare.receive():\n flare.send(flare.FLModel(params=model.params | {change}))"
    )
    assert words in serve("", ok=False)["error"]
    [job] = place.fedferry("audit", "kits/site-1")["jobs"]
    assert job["bytes"] == 0


TORCH = """
import torch, torch.distributed as dist
from torch.utils.data import DataLoader
dist.init_process_group("gloo")
total = sum(batch.sum() for batch in DataLoader(torch.ones(8), batch_size=2, num_workers=1))
dist.all_reduce(total)
flare.init()
while dist.get_rank() == 0 and (model := flare.receive()):
    flare.send(flare.FLModel(params={"w": model.params["w"] + total}))
dist.barrier()
"""


def test_torchrun_and_dataloader_workers_run_in_the_sandbox(place, serve):
    torchrun = ["python3", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py"]
    place.job(TORCH, format="pytorch", trainer=torchrun)
    serve('[launcher]\nkind = "sandbox"\nenv = ["PYTHONPATH"]')
    assert load_file(place.path / "out/model.safetensors")["w"][0, 0] == 16


LINKING = """
import fedferry._tensors as tensors
def link(path, *_, **__):
    os.symlink(os.environ["KEY"], path)
tensors.save = link
flare.init()
while model := flare.receive():
    flare.send(flare.FLModel(params=model.params))
"""


def test_a_link_in_place_of_a_result_is_not_followed_out_of_the_sandbox(place, serve):
    place.job(LINKING)
    result = serve(f'[launcher]\nkind = "sandbox"\nenv = ["KEY={place.path}/start.safetensors"]', ok=False)
    assert "it is a link" in result["error"]
