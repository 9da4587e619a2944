"""What a trainer keeps for its next task."""

from safetensors.numpy import load_file

# It counts its own results, and adds that count. Its first try of round 2 ends before it has answered.
COUNTING = """
flare.init()
while task := flare.receive():
    previous, folder = flare.previous_state_dir(), flare.state_dir()
    assert not any(folder.iterdir())
    count = int((previous / "deep/count").read_text()) if previous else 0
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"count": count}))
        continue
    (folder / "deep").mkdir()
    (folder / "deep/count").write_text(str(count + 1))
    (folder / "private").write_text("never leaves")
    if task.current_round == 2 and not os.path.exists(failed := os.environ["PLACE"] + "/failed"):
        open(failed, "w").close()
        sys.exit(3)
    SummaryWriter().add_scalar("start", task.start_round, task.current_round)
    flare.send(flare.FLModel(params={"w": task.params["w"] + count}))
"""


def test_only_the_state_of_a_result_that_counts_is_kept(place):
    place.job(COUNTING, "[evaluate]", rounds=4)
    place.fedferry("run", "job.toml", "--out", "out", ok=False)
    result = place.fedferry("run", "job.toml", "--out", "out")
    assert load_file(result["model"])["w"][0, 0] == 0 + 1 + 2 + 3
    assert result["scores"][0]["metrics"] == {"count": 4}
    assert [it["value"] for it in place.metrics(result) if it["tag"] == "start"] == [0, 0, 2, 2]
    assert len(list(place.path.glob("out/checkpoint/local/site-1/state-*"))) == 1


def test_a_restarted_trainer_in_a_sandbox_has_its_state_and_the_server_none_of_it(place):
    place.provision("--sites", "site-1")
    policy = f"approve = false\n[launcher]\nkind = 'sandbox'\nwrite = ['{place.path}/notes']\nenv = ['PLACE']"
    (place.path / "kits/site-1/local/policy.toml").write_text(policy)
    (place.path / "notes").mkdir()
    place.job(COUNTING.replace("/failed", "/notes/failed"), rounds=4, restarts=1)
    site = place.start("site", "kits/site-1")
    try:
        result = place.fedferry("serve", "kits/server", "job.toml", "--out", "out")
    finally:
        site.terminate()
        print(site.communicate()[1])
    assert load_file(result["model"])["w"][0, 0] == 0 + 1 + 2 + 3
    assert not any(b"never leaves" in file.read_bytes() for file in (place.path / "out").rglob("*") if file.is_file())
