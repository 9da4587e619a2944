"""What the coordinator learns under secure aggregation."""

import numpy as np
from safetensors.numpy import load_file, save_file

SITES = ["site-1", "site-2", "site-3"]
TRAINER = """
import shutil
flare.init()
place, site = os.environ["PLACE"], flare.get_site_name()
dice = np.random.default_rng(int(site[-1]))
while model := flare.receive():
    if flare.is_evaluate():
        flare.send(flare.FLModel(params=model.params, metrics={"loss": 1.0, "rows": np.full(4, 7777)}))
        continue
    update = dice.normal(size=model.params["w"].shape).astype("f4")
    if model.current_round == 0:
        np.save(f"{place}/{site}.npy", update)
    else:
        shutil.copy(f"{place}/runs/test/checkpoint/results/{site}.spare", f"{place}/{site}.stored")
        update *= 0
    SummaryWriter().add_scalars("per_row", {"mean": 0.5})
    meta = {"NUM_STEPS_CURRENT_ROUND": 2, "control": np.full(4, 7777)}
    flare.send(flare.FLModel(params={"w": model.params["w"] + update}, metrics={"rows": [7777]}, meta=meta))
"""


def test_what_the_coordinator_stores_of_a_site_says_nothing_of_its_update(place):
    save_file({"w": np.zeros(100_000, "f4")}, place.path / "start.safetensors")
    place.job(TRAINER, "[evaluate]\nevery = 2\n[secure_aggregation]", sites=SITES, rounds=2)
    result = place.fedferry("run", "job.toml")
    updates = [np.load(place.path / f"{site}.npy") for site in SITES]
    stored = [load_file(place.path / f"{site}.stored")["w"] for site in SITES]
    for update, masked in zip(updates, stored, strict=True):
        assert abs(np.corrcoef(update, masked.view("i4"))[0, 1]) < 0.02
    mean = np.mean(updates, axis=0, dtype="f8")
    # Without the sites' seeds, not even their sum says anything.
    assert abs(np.corrcoef(mean, sum(stored).view("i4"))[0, 1]) < 0.02
    assert np.abs(load_file(result["model"])["w"] - mean).max() < 3 * 2**-26 + 2**-23

    assert {line["tag"] for line in place.metrics(result)} == {"per_row"}
    assert "rows" not in (place.path / "runs/test/evaluation.jsonl").read_text()
