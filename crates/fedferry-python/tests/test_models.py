"""Model files and tensors, through every command and through a Python trainer."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

INPUTS = Path(__file__).parents[2] / "fedferry-tensor/tests/inputs"
CASES = json.loads((INPUTS / "cases.json").read_text())["cases"]
ECHO = """
flare.init()
while model := flare.receive():
    flare.send(flare.FLModel(params=model.params or {}))
"""


def cases(kind, outcome):
    chosen = [case for case in CASES if (case["kind"], case["expect"]["outcome"]) == (kind, outcome)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


def path_of(case, place):
    for entry in case.get("layout", []):
        path = place.path / entry["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        if "text" in entry:
            path.write_text(entry["text"])
        elif "copy_of" in entry:
            shutil.copy(INPUTS / entry["copy_of"], path)
        else:
            os.symlink(entry["symlink_to"], path)
    return str((place.path if "layout" in case else INPUTS) / case["path"])


def check_refusal(result, expect):
    message = result["error"].replace(str(INPUTS), "")
    for name in expect["must_name"]:
        assert name in message
        message = message.replace(name, "")
    assert any(word.lower() in message.lower() for word in expect["say_one_of"]), message


@cases("model", "accept")
def test_a_model_survives_every_command_and_a_round(place, case):
    model, expect = path_of(case, place), case["expect"]
    place.fedferry("average", model, model, "--out", "mean")
    receive = place.start("receive", "tcp://127.0.0.1:0", "--out", "copy")
    place.fedferry("send", model, receive.stderr.readline().split()[-1])
    assert receive.wait() == 0
    formats = ["numpy", "pytorch"] if case["id"] in ("all_dtypes", "scalar_and_empty", "special_floats") else ["numpy"]
    for path in [model, "mean", "copy", *[place.run(ECHO, model=model, format=each)["model"] for each in formats]]:
        assert place.fedferry("inspect", path) == {
            "ok": True,
            "metadata": expect["metadata"],
            "tensors": expect["tensors"],
        }


@cases("model", "refuse")
def test_a_mistake_is_named_by_every_command(place, case):
    model = path_of(case, place)
    place.job(ECHO, model=model)
    for command in [
        ("inspect", model),
        ("average", model, "--out", "x"),
        ("send", model, "tcp://127.0.0.1:1"),
        ("run", "job.toml"),
    ]:
        check_refusal(place.fedferry(*command, ok=False), case["expect"])


def average(place, case, ok):
    weights = ",".join(str(site["weight"]) for site in case["sites"])
    return place.fedferry(
        "average", *[INPUTS / site["path"] for site in case["sites"]], "--weights", weights, "--out", "mean", ok=ok
    )


@cases("fedavg", "accept")
def test_an_average_is_exact(place, case):
    keys = ["name", "dtype", "shape", "bytes", "sha256"]
    expected = [{key: tensor[key] for key in keys} for tensor in case["expect"]["tensors"]]
    assert place.fedferry("inspect", average(place, case, True)["model"])["tensors"] == expected


@cases("fedavg", "refuse")
def test_a_bad_update_is_named(place, case):
    check_refusal(average(place, case, False), case["expect"])


def test_other_forms_of_the_same_mistakes(place):
    np.save(place.path / "one.npy", np.ones(2))
    np.savez(place.path / "words.npz", labels=np.array(["a"]))
    np.savez(place.path / "whole.npz", w=np.full(1000, 7, "u1"))
    whole = (place.path / "whole.npz").read_bytes()
    (place.path / "cut.npz").write_bytes(whole[:600])
    (place.path / "changed.npz").write_bytes(whole.replace(b"\7\7", b"\7\6", 1))
    (place.path / "old").mkdir()
    (place.path / "old/pytorch_model.bin").touch()
    for name, words in [
        ("one.npy", "numpy.savez"),
        ("words.npz", '"labels": its dtype "<U1"'),
        ("cut.npz", "truncated"),
        ("changed.npz", "damaged"),
        ("old", "pickle"),
    ]:
        assert words in place.fedferry("inspect", name, ok=False)["error"]
    assert "safetensors" in place.fedferry("average", "whole.npz", "--out", "mean.npz", ok=False)["error"]


def test_a_cached_repository_stands_for_its_main_snapshot(place):
    case = next(case for case in CASES if case["id"] == "hub_cache")
    assert place.fedferry("inspect", Path(path_of(case, place)).parents[1])["tensors"] == case["expect"]["tensors"]


def test_received_arrays_are_mapped_writable_and_in_layer_order(place):
    np.savez(place.path / "layers.npz", *[np.full((2, 3), n, "f4") for n in range(12)], big=np.zeros(5_000_000, "f8"))
    script = """
    import resource
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    flare.init()
    assert "torch" not in sys.modules and not __import__("importlib.util").util.find_spec("torch")
    before, kept = peak(), []
    while model := flare.receive():
        assert kept or peak() - before < 20_000
        assert list(model.params) == [*[f"arr_{n}" for n in range(12)], "big"]
        model.params["arr_1"] += 1
        kept.append(model.params["arr_1"])
        model.params["arr_2"] = np.arange(6, dtype=">f4").reshape(3, 2).T
        flare.send(model)
    assert [array[0, 0] for array in kept] == [2, 3, 4]
    """
    result = load_file(place.run(script, model="layers.npz", rounds=3)["model"])
    assert (result["arr_1"] == 4).all() and result["arr_2"].tolist() == [[0, 2, 4], [1, 3, 5]]


def test_a_state_dict_is_sent_as_it_is(place):
    import torch
    from safetensors.torch import load_file, save_file

    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype)

    start = {"half": zeros(2, dtype=torch.bfloat16), "view": zeros(3, 2), "embed": zeros(2), "nested/scale": zeros()}
    start |= {"count": zeros(dtype=torch.int64), "column": zeros(1), "twin": zeros(1, dtype=torch.complex64)}
    save_file(start, place.path / "start.safetensors")
    script = """
    import torch
    flare.init()
    params = flare.receive().params
    assert params["half"].dtype == torch.bfloat16
    embed = torch.nn.Parameter(torch.tensor([1.0, 2.0]))
    flare.send(flare.FLModel(params={
        "half": params["half"].add_(1.5), "view": torch.arange(6.0).reshape(2, 3).T, "embed": embed, "head": embed,
        "count": torch.tensor(7), "nested": {"scale": 0.25}, "column": torch.eye(3)[1:2, 1],
        "twin": torch.tensor([1 + 2j]).conj(),
    }))
    """
    result = {name: tensor.tolist() for name, tensor in load_file(place.run(script, format="pytorch")["model"]).items()}
    assert result == {
        "half": [1.5, 1.5],
        "view": [[0, 3], [1, 4], [2, 5]],
        "embed": [1, 2],
        "count": 7,
        "nested/scale": 0.25,
        "column": [1],
        "twin": [1 - 2j],
    }


@pytest.mark.parametrize("tensors", ["numpy", "pytorch"])
def test_sending_adds_no_more_than_the_largest_tensor(place, tensors):
    save_file({str(n): np.zeros((1000, 4000), "f8") for n in range(3)}, place.path / "start.safetensors")
    script = f"""
    import resource, {tensors.removeprefix("py")} as library
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    flare.init()
    params = {{name: library.ones((4000, 1000), dtype=library.float64).T for name in flare.receive().params}}
    before = peak()
    flare.send(flare.FLModel(params=params))
    assert peak() - before < 1.25 * 32e6, peak() - before
    """
    assert (load_file(place.run(script, format=tensors)["model"])["2"] == 1).all()


def test_a_model_on_a_shared_file_system_outlasts_its_file(place):
    """ramfs stands for a file system that is not known to be local, and cutting the file for its removal elsewhere."""
    script = """
import shutil, pathlib, fedferry._tensors
path = pathlib.Path(shutil.copy("start.safetensors", "shared"))
model = fedferry._tensors.ModelFile(path)
path.write_bytes(b"")
print(model.tensor("w", False).sum())
"""
    (place.path / "shared").mkdir()
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t ramfs none shared && exec "$@"', "sh"]
    printed = subprocess.check_output([*mounted, place.bin / "python", "-c", script], cwd=place.path, text=True)
    assert printed == "15.0\n"
