"""Privacy budgets, which the sites keep count of."""

import json
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

# Each round costs as much. One gives ε = 2.279, two 3.234, and three 4.002.
TRAINER = """
flare.init()
config = flare.job_config()
while model := flare.receive():
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={"loss": 0.25}), weight=77)
        continue
    if flare.get_task_name() == "hello":
        flare.send(flare.FLModel(metrics={"rows": 1}), weight=1)
        continue
    try:
        if config.get("charges", True):
            spent = flare.spend_privacy("heart", noise_multiplier=1.5, sample_rate=0.04, steps=250)
            print("spent", spent)
    except fedferry.BudgetSpent:
        match config.get("on_refusal"):
            case "break":
                break
            case "continue":
                continue
            case "other":
                flare.spend_privacy("lung", noise_multiplier=9, sample_rate=0.01, steps=1)
            case None:
                raise
    SummaryWriter().add_scalar("secret", 0.5)
    answer = flare.FLModel(params={"w": model.params["w"] + 1}, metrics={"secret": 1}, meta={"secret": 2})
    flare.send(answer, weight=1234 + 1000 * model.current_round)
"""


def job(place, budgets, tables="", flow=None, **keys):
    """`budgets` has each site's further keys for its dataset."""
    (place.path / "heart.csv").write_text("age\n1\n")
    for site, entry in budgets.items():
        tables += f"\n[site_datasets.{site}]\nheart = {{path = 'heart.csv', delta = 1e-5, {entry}}}"
    keys = {"sites": list(budgets), "datasets": ["heart"], "rounds": 5} | keys
    place.workflow(flow, TRAINER, tables, **keys) if flow else place.job(TRAINER, tables, **keys)


def spent_by(result):
    return {site: round(datasets[0]["spent"], 2) for site, datasets in result["privacy"].items()}


def test_spent_sites_leave_in_good_order_whatever_their_scripts_do(place):
    refusals = {"a": None, "b": "break", "c": "send", "d": "continue"}
    budgets = dict.fromkeys("abd", "epsilon = 3") | {"c": "epsilon = 3.5, weight = 50, scores = true"}
    tables = "".join(f"[site_config.{site}]\non_refusal = '{what}'\n" for site, what in refusals.items() if what)
    job(place, budgets, f"{tables}[evaluate]\nevery = 5", min_sites=1, grace=60)
    result = place.fedferry("run", "job.toml", "--out", "out")
    assert [it["weights"] for it in result["rounds"]] == [{"a": 1200, "b": 1200, "c": 50, "d": 1200}, {"c": 50}]
    assert result["stopped_early"] and "the privacy budget of the dataset heart is spent" in result["out_of_budget"]
    assert load_file(result["model"])["w"][0, 0] == 2
    assert spent_by(result) == {"a": 2.28, "b": 2.28, "c": 3.23, "d": 2.28}
    assert {line["site"] for line in place.metrics(result)} == {"c"}
    assert {line["site"] for line in result["scores"] if line["metrics"]} == {"c", None}
    report = (place.path / "out/report.html").read_text()
    assert "too few sites had a privacy budget left" in report and f"{result['privacy']['c'][0]['spent']:.3f}" in report


def test_a_study_goes_on_with_its_ledgers_once_the_budget_is_raised(place):
    for epsilon, rounds, spent in [(3, 1, 2.28), (3, 1, 2.28), (4.5, 3, 4.0)]:
        job(place, {"a": f"epsilon = {epsilon}"})
        result = place.fedferry("run", "job.toml", "--out", "out")
        assert (len(result["rounds"]), spent_by(result)) == (rounds, {"a": spent})
        assert load_file(result["model"])["w"][0, 0] == rounds


def test_no_tensors_leave_without_a_charge_and_no_untrained_model_passes_for_a_result(place):
    job(place, {"a": "epsilon = 1"})
    free = place.fedferry("run", "job.toml", "--set", "config.charges=false", ok=False)
    assert "nothing was charged for this task" in free["error"]
    assert "ε is 0.000 of 1" in place.fedferry("run", "job.toml", ok=False)["error"]


def test_a_secure_workflow_ends_well_with_the_model_that_it_last_sent(place):
    flow = """
    x = job.model
    for _ in range(job.rounds):
        x = job.ask("train", x).mean()
    job.save(x)
    """
    job(place, {"a": "epsilon = 3.5", "b": "epsilon = 9", "c": "epsilon = 9"}, "[secure_aggregation]", flow)
    result = place.fedferry("run", "job.toml")
    assert result["stopped_early"] and load_file(result["model"])["w"][0, 0] == pytest.approx(2)


def test_a_workflow_s_untrained_model_is_no_result_and_its_own_save_stands(place):
    job(place, {"a": "epsilon = 1"}, flow='job.ask("hello")\njob.ask("train", job.model)')
    assert "ε is 0.000 of 1" in place.fedferry("run", "job.toml", ok=False)["error"]
    flow = """
    x = job.ask("train", job.model).mean()
    job.save(x)
    job.ask("train", x * 100)
    """
    job(place, {"a": "epsilon = 3"}, flow=flow)
    result = place.fedferry("run", "job.toml")
    assert result["stopped_early"] and load_file(result["model"])["w"][0, 0] == 1


@pytest.mark.parametrize("flow", [None, 'for _ in range(6):\n    job.save(job.ask("train", job.model).mean())'])
def test_another_site_is_drawn_in_place_of_a_spent_one(place, flow):
    budgets = {"a": "epsilon = 1", "b": "epsilon = 50", "c": "epsilon = 50"}
    job(place, budgets, flow=flow, sites_per_round=2, rounds=6)
    result = place.fedferry("run", "job.toml")
    assert [sorted(it["weights"]) for it in result["rounds"]] == [["b", "c"]] * 6 and not result["stopped_early"]


def test_a_charge_to_one_dataset_does_not_lift_the_refusal_of_another(place):
    (place.path / "lung.csv").write_text("age\n1\n")
    entry = "epsilon = 1}\nlung = {path = 'lung.csv', delta = 1e-5, epsilon = 8"
    job(place, {"a": entry}, "[config]\non_refusal = 'other'", datasets=["heart", "lung"])
    assert "dataset heart is spent" in place.fedferry("run", "job.toml", ok=False)["error"]


def test_another_name_does_not_get_around_a_budget(place):
    job(place, {"a": "epsilon = 3}\nalias = {path = 'heart.csv'"}, datasets=["alias"])
    assert "have the same files" in place.fedferry("run", "job.toml", ok=False)["error"]

    job(place, {"a": "epsilon = 3"}, rounds=1)
    place.fedferry("run", "job.toml", "--out", "out")
    for file in place.path.rglob("heart.ledger*"):
        file.rename(file.with_name(file.name.replace("heart", "earlier")))
    error = place.fedferry("run", "job.toml", "--out", "out", "--set", "rounds=2", ok=False)["error"]
    assert "may have been renamed" in error and "ledger for earlier" in (place.path / "out/logs/a.log").read_text()


def test_a_site_asks_for_approval_counts_over_jobs_and_stops_at_a_damaged_ledger(place):
    job(place, {"a": "epsilon = 1"}, rounds=1)
    place.provision("--sites", "a", "--no-approval")
    entry = f"[heart]\npath = '{place.path}/heart.csv'\nepsilon = 8\ndelta = 1e-5"
    (place.path / "kits/a/local/datasets.toml").write_text(entry)
    site = place.start("site", "kits/a")
    try:
        first = place.start("serve", "kits/server", "job.toml", "--out", "first")
        next(line for line in first.stderr if "is waiting for approval" in line)
        [app] = place.fedferry("review", "kits/a")["waiting"]
        assert "ε = 0.000 of 8" in app["budgets"][0] and "as true as the approved code" in app["budgets"][1]
        place.fedferry("approve", "kits/a", app["hash"])
        assert json.loads(first.communicate()[0])["ok"]
        second = place.fedferry("serve", "kits/server", "job.toml", "--out", "second")
        [heart] = place.fedferry("privacy", "kits/a")["datasets"]
        assert heart == {"name": "heart", "spent": pytest.approx(3.23, abs=0.01), "epsilon": 8, "delta": 1e-5}
        assert second["privacy"] == {"a": [heart]}
        assert [it["steps_charged"] for it in place.fedferry("audit", "kits/a")["jobs"]] == [{"heart": 250}] * 2

        (place.path / "kits/a/.fedferry/privacy/heart.ledger").write_text("")
        refused = place.fedferry("serve", "kits/server", "job.toml", "--out", "third", ok=False)
        assert "ledger of the dataset heart is damaged" in refused["error"]
        assert "restore it" in place.fedferry("privacy", "kits/a", ok=False)["error"]
    finally:
        site.terminate()
        site.communicate()


# It goes after the template's call of attach.
WATCH = """
torch.manual_seed(0)
def note(optimizer):
    with open(f"{os.environ['PLACE']}/steps", "a") as file:
        print(net.bias.grad.item(), file=file)
optimizer.attach_step_hook(note)
plain = torch.utils.data.DataLoader(patients, batch_size=20)
try:
    fedferry.opacus.attach(type(optimizer)(torch.optim.SGD(net.parameters()), **SETTINGS), plain, "patients")
    raise SystemExit("a loader without Poisson sampling was taken")
except fedferry.Error as error:
    assert "Poisson" in str(error)
"""


def test_the_template_s_count_is_never_below_that_of_opacus_through_a_kill_and_a_second_run(place):
    from opacus.accountants import RDPAccountant

    place.job("", format="pytorch")  # so that trainers find PyTorch
    place.fedferry("new", "private", "--from", "opacus")
    script, steps = place.path / "private/app/train.py", place.path / "steps"
    watch = "import os\nSETTINGS = dict(noise_multiplier=1, max_grad_norm=1, expected_batch_size=20)" + WATCH
    script.write_text(script.read_text().replace("while model", f"{watch}while model"))
    job_file = place.path / "private/job.toml"
    job_file.write_text(job_file.read_text().replace("epsilon = 8", "epsilon = 2.5"))
    run = ["run", "private/job.toml", "--out", "out", "--set", 'sites=["site-1"]']

    killed = place.start(*run, "--set", "rounds=1000")
    while not (steps.exists() and len(steps.read_text().split()) > 35):
        assert killed.poll() is None, killed.communicate()[1]
        time.sleep(0.01)
    killed.kill()
    killed.communicate()
    result = place.fedferry(*run, "--set", "rounds=1000")

    gradients = np.loadtxt(steps)
    accountant = RDPAccountant()
    accountant.history = [(1.5, 0.04, len(gradients))]
    [patients] = result["privacy"]["site-1"]
    assert accountant.get_epsilon(1e-5) <= patients["spent"] <= 2.5
    assert result["stopped_early"] and len(gradients) > 100
    # The noise alone gives a mean gradient the deviation 1.5 / 20.
    assert 0.07 < gradients[50:].std() < 0.13
    weight = load_file(result["model"])["weight"]
    assert weight[0] > 0 > weight[1]


MISUSES = """
import opacus, torch, fedferry.opacus
flare.init()
flare.receive()

def error_of(step):
    net = torch.nn.Linear(1, 1)
    net, optimizer, loader = opacus.PrivacyEngine().make_private(
        module=net, optimizer=torch.optim.SGD(net.parameters()), noise_multiplier=9, max_grad_norm=1,
        data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(400, 1)), batch_size=100),
    )
    fedferry.opacus.attach(optimizer, loader, "heart")
    try:
        for [rows] in loader:
            net(rows).sum().backward()
            step(net, optimizer)
    except (ValueError, fedferry.Error) as error:
        return str(error)

assert "cleared" in error_of(lambda net, it: (it.step(), net.zero_grad()))
assert "several batches" in error_of(lambda net, it: (it.signal_skip_step(), it.step(), it.zero_grad()))
flare.send(flare.FLModel(params=flare.receive().params))
"""


def test_steps_that_would_be_wrong_or_charged_too_little_are_refused(place):
    (place.path / "heart.csv").write_text("age\n1\n")
    budget = "[site_datasets.a]\nheart = {path = 'heart.csv', delta = 1e-5, epsilon = 8}"
    place.job(MISUSES, budget, format="pytorch", sites=["a"], datasets=["heart"], rounds=1)
    assert len(place.fedferry("run", "job.toml")["rounds"]) == 1
