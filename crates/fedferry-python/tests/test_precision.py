"""Small steps are not rounded away, and a variance stays above 0."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file as save_torch

SITES = [f"site-{number}" for number in range(1, 5)]
BITS, SECURE = "[transfer]\nbits = 4", "[secure_aggregation]"
# One that always travels exactly, and one that is quantised or masked in 32 bits.
SIZES = {"small": 3, "large": 20_000}
BF16_STEP = 2**-7

# NumPy has no bf16, so this works on its bits.
ONE_SITE_STEPS = """
flare.init()
moves = flare.get_site_name() == "site-1"
while model := flare.receive():
    for x in model.params.values():
        if not DIFFERENCE:
            x["BF16"] += moves
        else:
            x["BF16"] = 0x3C00 * moves
    flare.send(flare.FLModel(params=model.params, params_type="DIFF" if DIFFERENCE else "FULL"))
"""


@pytest.mark.parametrize(
    ("tables", "is_difference"), [("", False), ("", True), (BITS, False), (BITS, True), (SECURE, False)]
)
def test_a_16_bit_model_learns_from_small_steps_and_goes_on_with_them(place, tables, is_difference):
    start = {name: torch.ones(size, dtype=torch.bfloat16) for name, size in SIZES.items()}
    save_torch(start, place.path / "start.safetensors")
    place.job(f"DIFFERENCE = {is_difference}" + ONE_SITE_STEPS, tables, sites=SITES, rounds=12)
    # Each of the first runs alone gains too little to show.
    for rounds in [1, 2, 12]:
        result = place.fedferry("run", "job.toml", "--out", "out", "--set", f"rounds={rounds}")
    for tensor in load_torch(result["model"]).values():
        assert tensor.dtype == torch.bfloat16 and (tensor == 1 + 3 * BF16_STEP).all()


@pytest.mark.parametrize(
    "tables",
    ["", BITS, SECURE, "[strategy]\nname = 'median'", "[strategy]\nname = 'fedavgm'\nmomentum = 0\nplain = ['small']"],
)
def test_a_result_in_any_float_type_counts_at_its_full_precision(place, tables):
    start = {name: np.ones(size, "f2") for name, size in SIZES.items()}
    start |= {"own": np.ones(2, "f2"), "f4": np.ones(2, "f4"), "mask": np.array([-np.inf, np.nan], "f2")}
    save_file(start, place.path / "start.safetensors")
    script = """
    flare.init()
    while model := flare.receive():
        # A quarter of what an f16 can hold.
        wider = "f4" if model.current_round % 2 else "f8"
        params = {name: x.astype(wider) + 2**-12 for name, x in model.params.items()}
        # And one whole step, at one site, in less than the model's precision.
        params["f4"] = model.params["f4"].astype("f2") + np.float16(2**-10 * (flare.get_site_name() == "site-1"))
        flare.send(flare.FLModel(params=params))
    """
    result = place.run(script, tables=tables + "\n[tensors]\nlocal = ['own']", sites=SITES, rounds=8)
    final = load_file(Path(result["model"]).parent / "sites/site-2/model.safetensors")
    assert {name: it.dtype for name, it in final.items()} == {name: it.dtype for name, it in start.items()}
    for name in ["small", "large", "own"]:
        assert (final[name] == 1 + 2**-9).all(), name
    assert (final["f4"] == (1 if "median" in tables else 1 + 2**-9)).all()
    np.testing.assert_array_equal(final["mask"], start["mask"])


def test_a_difference_too_small_for_a_16_bit_model_is_kept_under_bits(place):
    save_file({name: np.ones(size, "f2") for name, size in SIZES.items()}, place.path / "start.safetensors")
    script = """
    flare.init()
    while model := flare.receive():
        flare.send(flare.FLModel(params={name: x * 0 + 2**-12 for name, x in model.params.items()}, params_type="DIFF"))
    """
    for tensor in load_file(place.run(script, tables=BITS, rounds=8)["model"]).values():
        assert (tensor == 1 + 2**-9).all()


def test_secure_aggregation_takes_any_variance_unless_a_range_is_set(place):
    save_file({name: np.ones(size, "f4") for name, size in SIZES.items()}, place.path / "start.safetensors")
    script = """
    flare.init()
    while model := flare.receive():
        grows = ["small", "large"][model.current_round]
        model.params[grows] += 900 * (flare.get_site_name() == "site-1")
        flare.send(model)
    """
    for tensor in load_file(place.run(script, tables=SECURE, sites=SITES[:3], rounds=2)["model"]).values():
        assert (tensor == 301).all()
    error = place.run(script, ok=False, tables=SECURE + "\nrange = 16", sites=SITES[:3])["error"]
    assert "more than the range of 16" in error


@pytest.mark.parametrize(
    "tables", ["[strategy]\nname = 'fedavgm'", "[strategy]\nname = 'fedadam'\nlearning_rate = 1", BITS, SECURE]
)
def test_a_variance_stays_above_0_whatever_its_name(place, tables):
    start = {"arr_0": np.ones(3, "f4"), "arr_1": np.ones((2, 10_000), "f4"), "arr_2": np.ones(3, "f2")}
    save_file(start, place.path / "start.safetensors")
    script = """
    flare.init()
    dice = np.random.default_rng(0)
    while model := flare.receive():
        assert all((x > 0).all() for x in model.params.values()), model.current_round
        params = {name: x * 1e-3 ** dice.random(x.shape) for name, x in model.params.items()}
        flare.send(flare.FLModel(params=params))
    """
    for tensor in load_file(place.run(script, tables=tables, sites=SITES[:3], rounds=8)["model"]).values():
        assert (tensor > 0).all() and tensor.mean() < 0.1


@pytest.mark.parametrize("tables", ["", BITS, SECURE])
def test_a_value_that_collapses_keeps_no_remainder_of_its_old_size(place, tables):
    save_file({"half": np.ones(2, "f2"), "wide": np.ones(2, "f4")}, place.path / "start.safetensors")
    script = """
    flare.init()
    while model := flare.receive():
        values = [0.01, 0] if model.current_round else [2000 + (flare.get_site_name() == "site-1"), 1 + 2**-12]
        half = np.array(values, "f4")
        flare.send(flare.FLModel(params={"half": half, "wide": half.astype("f2") if model.current_round else half}))
    """
    place.job(script, tables, sites=SITES[:3], rounds=2)
    for tensor in load_file(place.fedferry("run", "job.toml")["model"]).values():
        np.testing.assert_allclose(tensor, [0.01, 0], atol=1e-5)
