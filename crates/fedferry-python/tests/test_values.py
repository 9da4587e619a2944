"""Who speaks for a site, and what becomes of all that it sends."""

import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.mark.parametrize("variable", ["SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK"])
def test_rank_0_speaks_for_the_site_even_if_another_is_first(place, variable):
    script = """
    flare.init()
    while flare.is_running():
        flare.send(flare.FLModel(params={"w": np.full((2, 3), int(sys.argv[1]), "f4")}))
    """
    launcher = f"{variable}=1 python3 train.py 1 && {variable}=0 python3 train.py 0"
    assert (load_file(place.run(script, trainer=["sh", "-c", launcher])["model"])["w"] == 0).all()


def test_nested_scores_lists_arrays_and_images_are_kept(place):
    script = """
    flare.init()
    model = flare.receive()
    flare.log("slice", np.array([[0, 0.5, 1]]), "IMAGE", global_step=3)
    model.metrics = {"dice": {"liver": 0.5, "lung": {"left": np.float32(1)}}, "matrix": np.eye(2), "top": [1, 2]}
    model.meta["counts"] = np.arange(3)
    flare.send(model)
    """
    result = place.run(script, warnings=1)
    assert {point["tag"]: point["value"] for point in place.metrics(result)} == {
        "slice": None,
        "dice/liver": 0.5,
        "dice/lung/left": 1,
        "matrix": [[1, 0], [0, 1]],
        "top": [1, 2],
    }
    events = EventAccumulator(str(Path(result["model"]).parent / "tb_events/site-1")).Reload()
    png = events.Images("slice")[0].encoded_image_string
    assert struct.unpack(">II", png[16:24]) == (3, 1)
    assert zlib.decompressobj().decompress(png.split(b"IDAT")[1]) == bytes([0, 0, 127, 255])


def test_what_cannot_be_logged_is_refused_by_name(place):
    script = """
    flare.init()
    for value, kind, words in [(np.zeros(5), "IMAGE", "shape"), ("x" * (49 << 20), "TEXT", "limit of 48 MiB")]:
        try:
            flare.log("big", value, kind)
        except ValueError as error:
            assert "big" in str(error) and words in str(error), error
        else:
            sys.exit(f"{kind} was taken")
    flare.send(flare.receive())
    """
    assert place.metrics(place.run(script)) == []


def test_a_result_that_cannot_be_written_is_named_at_the_coordinator(place):
    script = """
    import resource
    flare.init()
    model = flare.receive()
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
    flare.send(model)
    """
    first_line = place.run(script, ok=False)["error"].splitlines()[0]
    assert "cannot write" in first_line and "File too large" in first_line


def test_a_difference_of_zeros_costs_almost_nothing(place):
    save_file({"w": np.random.default_rng(0).random(2_000_000, "f4")}, place.path / "start.safetensors")
    script = """
    flare.init()
    flare.send(flare.FLModel(params_type="DIFF", params={"w": 0 * flare.receive().params["w"]}))
    """
    result = place.run(script)
    assert re.search(r"1 site, .* MB out, [\d.]+ k?B in", place.log), place.log
    assert (load_file(result["model"])["w"] == load_file(place.path / "start.safetensors")["w"]).all()
