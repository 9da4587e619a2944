"""Runs what the manual shows. The Rust in the crates' READMEs runs as their doctests."""

import configparser
import html
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from answers import check_model
from safetensors.numpy import load_file, save_file

import jobs
from federation import SERVER, alive, free_port

ROOT = Path(__file__).parents[3]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("crates/*/README.md")]

# These build or install. The tests get what they make from `cargo xtask test`, and `cargo xtask dist` tries installing.
BUILDS = r"(?m)^(cargo (xtask ci|build --release|install --locked)|pip install \./crates/fedferry-python)\b.*$"
# A site is started as from another terminal, and stopped at the end.
PRELUDE = """
set -eu
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
behind() {
    log=$(mktemp -p .)
    "$@" 2>"$log" &
    until grep -qE 'registered|next attempt|listening' "$log"; do kill -0 $! || { cat "$log"; exit 1; }; sleep 0.1; done
}
"""


def blocks(page, language="sh"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


@pytest.fixture
def shell(tmp_path):
    def run(script, replacing=None, **environment):
        for old, new in (replacing or {}).items():
            assert old in script
            script = script.replace(old, str(new))
        script = re.sub(r"(?m)^(?=fedferry site )", "behind ", re.sub(BUILDS, "", script))
        path = os.pathsep.join(
            [f"{os.environ['FEDFERRY_VENV']}/bin", str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        environment = os.environ | {"PATH": path, "no_proxy": "*", "NO_PROXY": "*"} | environment
        settings = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True, "timeout": 900}
        return subprocess.run(["bash", "-c", PRELUDE + script], input="y\n", check=True, **settings).stdout

    return run


def test_every_block_is_one_that_is_run_below():
    found = {page.relative_to(ROOT).as_posix(): re.findall(r"(?m)^```(\w+)", page.read_text()) for page in PAGES}
    is_doctest = {page: page.startswith("crates/") and set(kinds) == {"rust"} for page, kinds in found.items()}
    assert {page: " ".join(kinds) for page, kinds in found.items() if kinds and not is_doctest[page]} == {
        "README.md": "sh",
        "crates/fedferry-python/README.md": "sh",
        "docs/dev/architecture.md": "text",
        "docs/federation.md": "sh sh sh toml sh sh sh",
        "docs/nvflare.md": "sh json",
        "docs/reference/job-file.md": "toml sh",
        "docs/reference/python.md": "python",
        "docs/researcher/first-job.md": "sh sh sh",
        "docs/researcher/privacy.md": "sh",
        "docs/researcher/statistics.md": "toml sh",
        "docs/researcher/studies.md": "sh toml sh python sh toml toml",
        "docs/researcher/submitting.md": "sh sh",
        "docs/researcher/workflows.md": "sh python toml",
        "docs/site/launchers.md": "toml text toml text toml",
        "docs/site/running.md": "sh toml toml toml ini",
    }


def test_the_manual_is_short():
    for_users = [page for page in ROOT.glob("docs/**/*.md") if page.parent.name != "dev"]
    words = [
        word for page in [ROOT / "README.md", ROOT / "SECURITY.md", *for_users] for word in page.read_text().split()
    ]
    assert len(words) <= 16_000


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], (page, anchor)


def test_the_readme_s_demo_ends_as_its_picture(shell):
    printed = shell(blocks("README.md")[0], {"cargo run --profile quick --": "fedferry"})
    shown = [html.unescape(line) for line in re.findall(r">([^<]+)</text>", (ROOT / "docs/demo.svg").read_text())]
    assert "together" in shown[-1] and "\n".join(shown[-5:]) in printed
    assert re.search(r"report: .*/runs/digits/report.html\n$", printed)


@pytest.mark.parametrize("page", ["docs/researcher/first-job.md", "crates/fedferry-python/README.md"])
def test_the_first_job(shell, tmp_path, page):
    shell("".join(blocks(page)[:2]))
    assert (
        list(tmp_path.glob("runs/my-job/tb_events/site-1/*")) and (tmp_path / "runs/my-job/model.safetensors").exists()
    )


def test_a_private_study_and_a_site_s_budget(shell, tmp_path):
    shown = shell(blocks("docs/researcher/privacy.md")[0], PYTHONPATH=sysconfig.get_path("purelib"))
    assert "site-2 has spent ε = 2.279 of 8 at δ = 1e-5 on patients" in shown
    shell("fedferry provision kits --server 127.0.0.1:8002 --sites a")
    (tmp_path / "kits/a/local/datasets.toml").write_text("".join(blocks("docs/site/running.md", "toml")[:2]))
    assert "heart has spent ε = 0.000 of 8 at δ = 1e-5" in shell("fedferry privacy kits/a")


@pytest.mark.download
def test_fine_tuning_a_published_model(shell, tmp_path):
    example = "crates/fedferry-python/examples/resnet"
    shutil.copytree(ROOT / example, tmp_path / example)
    shell(blocks("docs/researcher/first-job.md")[2], PYTHONPATH=sysconfig.get_path("purelib"))
    lines = map(json.loads, next(tmp_path.rglob("metrics.jsonl")).read_text().splitlines())
    scores = [line["value"] for line in lines if "accuracy" in line["tag"]]
    assert scores[0] < 0.3 and scores[-1] > 0.6


def test_a_workflow_on_one_machine_and_from_a_notebook_on_a_server(shell, tmp_path):
    page = "docs/researcher/workflows.md"
    new, run = blocks(page)[0].splitlines()
    shell(f"{new}\nfedferry provision kits --server 127.0.0.1:{free_port()} --sites a --researchers ana --no-approval")
    [outputs], [policy] = blocks(page, "toml"), blocks("docs/federation.md", "toml")
    job = (tmp_path / "mine/job.toml").read_text().replace('outputs = ["dc"]', outputs)
    job = re.sub(r"sites = .*\nsites_per_round = 2", 'sites = ["a"]', job)
    (tmp_path / "mine/job.toml").write_text(job)
    (tmp_path / "mine/app/flow.py").write_text(blocks(page, "python")[0])
    (tmp_path / "kits/server/local").mkdir(exist_ok=True)
    (tmp_path / "kits/server/local/policy.toml").write_text(policy)
    notebook = blocks("docs/reference/python.md", "python")[0].replace("job.toml", "mine/job.toml")
    (tmp_path / "notebook.py").write_text(f"import fedferry, pandas\n{notebook}")
    served = 'behind fedferry serve kits/server\nfedferry site kits/a\nPYTHONPATH="$PACKAGES" python notebook.py'
    shell(f"{run}\n{served}", PACKAGES=sysconfig.get_path("purelib"))
    here, there, slower = (
        (tmp_path / it / "model.safetensors").read_bytes() for it in ("scaffold", "results", "slower")
    )
    assert here == there != slower


def test_the_study_its_settings_and_fedprox(shell, tmp_path):
    page = "docs/researcher/studies.md"
    printed = shell(
        "".join(blocks(page)[:2]), {"1,2,3": "1,2", "0.1,0.02": "0.1", "--baselines": "--baselines --set rounds=1"}
    )
    assert "config.lr = 0.02" in (tmp_path / "comparison.html").read_text() and (tmp_path / "scores.csv").exists()
    assert "site-2 alone" in printed and "The seed had no effect" in printed
    assert "stopped early" in printed and "weighted mean: test_loss 0.0" in printed

    def loss(out, round):
        lines = map(json.loads, (tmp_path / out / "evaluation.jsonl").read_text().splitlines())
        return next(line["metrics"]["test_loss"] for line in lines if (line["round"], line["site"]) == (round, None))

    assert loss("momentum", 4) < loss("plain", 4) < loss("slower", 4)
    job, trainer = tmp_path / "study/job.toml", tmp_path / "study/app/train.py"
    job.write_text(job.read_text().split("[config]")[0] + blocks(page, "toml")[0] + "[evaluate]")
    loop = r"(?s)    for _ in range.*?(?=    writer)"
    trainer.write_text(re.sub(loop, blocks(page, "python")[0], trainer.read_text()))
    shell("fedferry run study/job.toml --out prox --set rounds=1 --set=config.{lr=0.1,steps=5,mu=1}")
    assert loss("prox", 0) > loss("plain", 0)


def test_an_analysis_here_and_on_real_sites_and_a_trainer_s_dataset(shell, tmp_path):
    job, entry = blocks("docs/researcher/statistics.md", "toml")[0], blocks("docs/site/running.md", "toml")[0]
    (tmp_path / "job.toml").write_text(job)
    names, random = ["cleveland", "hungarian", "va"], np.random.default_rng(0)
    shell(f"fedferry provision kits --server 127.0.0.1:{free_port()} --sites {','.join(names)} --researchers ana")
    for name in names:
        rows = random.integers([30, 150, 0, 1, 0], [80, 350, 2, 5, 2], (200, 5))
        np.savetxt(tmp_path / f"{name}.csv", rows, "%d", ",", header="age,chol,sex,cp,disease", comments="")
        own = entry.replace("/data/heart/cleveland", str(tmp_path / name))
        (tmp_path / f"kits/{name}/local/datasets.toml").write_text(own)
    (tmp_path / "notebook.py").write_text(
        "import fedferry\nserver = fedferry.connect('kits/ana')\njob = server.submit('job.toml')\nserver.watch(job)\n"
        "print(server.fetch(job, 'there').result['n'], server.datasets()[2].datasets[0]['columns'])"
    )
    sites = "".join(f"fedferry site kits/{name}\n" for name in names)
    printed = shell(
        f"{blocks('docs/researcher/statistics.md')[0]}behind fedferry serve kits/server\n{sites}python notebook.py"
    )
    assert printed.endswith("600 ['age', 'chol', 'sex', 'cp', 'disease']\n")
    assert (tmp_path / "risk/result.json").read_text() == (tmp_path / "there/result.json").read_text()

    shell("fedferry new mine")
    job, trainer = tmp_path / "mine/job.toml", tmp_path / "mine/app/train.py"
    files = "site_datasets = { site-1.heart = '../va.csv', site-2.heart = '../hungarian.csv' }"
    job.write_text(f"datasets = ['heart']\n{files}\n{job.read_text()}")
    trainer.write_text(f"{trainer.read_text()}\nimport fedferry.client\nprint(fedferry.client.dataset('heart'))")
    shell("fedferry run mine/job.toml --out out --set rounds=1")
    assert "/hungarian.csv" in (tmp_path / "out/logs/site-2.trainer.log").read_text()


@pytest.mark.parametrize("table", blocks("docs/researcher/studies.md", "toml")[1:], ids=["bits", "keep"])
def test_fewer_bytes(shell, tmp_path, table):
    shell(f"fedferry new job\ncat >> job/job.toml <<END\n{table}END")
    shell("fedferry run job/job.toml --out out --set rounds=1")
    assert (tmp_path / "out/checkpoint/rounding-after-1.safetensors").exists()


@pytest.mark.download
def test_fine_tuning_with_lora(shell, tmp_path):
    example = "crates/fedferry-python/examples/lora"
    shutil.copytree(ROOT / example, tmp_path / example)
    printed = shell(blocks("docs/researcher/studies.md")[2], PYTHONPATH=sysconfig.get_path("purelib"))
    lines = map(json.loads, (tmp_path / example / "out/evaluation.jsonl").read_text().splitlines())
    losses = [line["metrics"]["loss"] for line in lines if line["site"] is None]
    assert losses[-1] < losses[0] - 0.05 and "\nThe return statement " in printed


def test_the_job_file_and_the_trainer_in_rust(shell, tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/release").symlink_to(Path(os.environ["FEDFERRY"]).parent)
    save_file({"w": np.zeros(3, "f4")}, tmp_path / "model.safetensors")
    shell(blocks("docs/reference/job-file.md")[0])
    assert load_file(tmp_path / "out/model.safetensors")["w"] == pytest.approx([5] * 3)

    (tmp_path / "job.toml").write_text(blocks("docs/reference/job-file.md", "toml")[0])
    (tmp_path / "app/train").write_text("#!/bin/sh\nexec ./add_trainer\n")
    shell(
        "chmod +x app/train; mkdir gpt2; mv model.safetensors gpt2; env -u CUDA_VISIBLE_DEVICES fedferry run job.toml"
    )
    assert load_file(tmp_path / "runs/sentiment/model.safetensors")["w"] == pytest.approx([25 / 3] * 3)


def test_several_machines_submitting_and_operating_a_site(shell, tmp_path):
    provision, start, approve, one_job, *members = blocks("docs/federation.md")
    first, later = blocks("docs/researcher/submitting.md")
    # People type the id and the hashes that `jobs` has printed, and the root's fingerprint that they were read.
    lookups = r"""
        job_id() { fedferry jobs kits/ana | grep -oP '^[0-9a-f]{8}'; }
        hash_for() { until fedferry jobs kits/ana | grep -oP "fedferry approve \S*/$1 \K\w+"; do sleep 0.1; done; }
    """
    approve = re.sub(r"kits/(\S+) HASH", r"kits/\1 $(hash_for \1)", approve)
    typed = {
        "fl.example.org:8002": f"127.0.0.1:{free_port()}",
        "fedferry serve": "behind fedferry serve",
        " ID": " $(job_id)",
        "FINGERPRINT": r"$(fedferry kit list authority | tail -1 | grep -oP '\w{64}')",
    }
    first = first.replace("fedferry watch", approve + "fedferry watch")
    printed = shell("".join([lookups, provision, start, first, later, *members]), typed)
    assert "Finished 3 rounds" in printed and "after 5 rounds" in printed and "Removed the job" in printed
    assert (tmp_path / "results/model.safetensors").exists() and (tmp_path / "kits/server/startup/revoked.pem").exists()

    (tmp_path / "kits/server/local").mkdir()
    (tmp_path / "kits/server/local/policy.toml").write_text(blocks("docs/federation.md", "toml")[0])
    page, monitors = "docs/site/running.md", (ROOT / "docs/reference/output.md").read_text()
    unit = configparser.ConfigParser()
    unit.read_string(blocks(page, "ini")[0])
    script = f"behind {unit['Service']['ExecStart']}\ncurl 127.0.0.1:9464/metrics\n! fedferry jobs kits/ben 2>&1"
    as_server = {"/opt/fedferry/bin/": "", "site /srv/fedferry/kit": "serve kits/server", "9464": free_port()}
    printed = shell(script, as_server)
    metrics = re.findall(r"(?m)^fedferry_(\w+)", printed)
    assert metrics and all(f"`{name}`" in monitors for name in metrics)
    assert "ben is barred" in printed

    shell(start.split("\n", 1)[1] + one_job)
    assert (tmp_path / "out/model.safetensors").exists()
    (tmp_path / "my-kit/local/policy.toml").write_text(blocks(page, "toml")[2])
    assert "No app waits" in shell("fedferry review my-kit")

    serve = "behind fedferry serve kits/server my-job/job.toml\n"
    printed = shell(serve + blocks(page)[0], {"KIT": "kits/site-1", "9464": free_port()})
    assert "site-1 is connected" in printed
    metrics = re.findall(r"(?m)^fedferry_(\w+) ", printed)
    assert metrics and all(f"`{name}`" in monitors for name in metrics)

    here = {"/opt/fedferry/bin/": "", "/srv/fedferry/kit": "kits/site-1", "9464": free_port()}
    assert "site-1 is waiting" in shell(unit["Service"]["ExecStart"] + "\nfedferry status kits/site-1", here)


def test_joining_nvflare_and_the_doctor_beside_a_running_site(shell, federate):
    federation, page = federate(), "docs/nvflare.md"
    federation.start(SERVER)
    here = {"KIT": federation.kit("site-1"), "/path/to/venv/bin/python": sys.executable}
    kit = federation.kit("site-1")
    # The kit's own script, which start.sh puts in the background.
    federation._launch(
        "site-1", [kit / "startup/sub_start.sh"], {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    )
    federation.wait_for_sites()
    assert "NVFlare is running on the kit" in shell(f"! env fedferry site {kit} 2>&1")
    assert "site-1 is connected" in shell(blocks(page)[0], here)
    assert not alive(federation.processes["site-1"])

    federation.start_fedferry("site-1", python=f"{os.environ['FEDFERRY_VENV']}/bin/python")
    federation.wait_for_sites()
    assert "There seems to be one instance" in shell(f"timeout 4 {kit}/startup/sub_start.sh || true")
    assert "has NVFlare 2.9" in shell("fedferry doctor KIT --python /path/to/venv/bin/python", here)
    app = jobs.native()
    app.config = json.loads(blocks(page, "json")[0].replace("pytorch", "numpy"))
    app.files["train.py"] = f"import os; os.execl('{Path(os.environ['FEDFERRY']).parent}/examples/add_trainer', 'add')"
    check_model(federation.complete(jobs.write_job(federation.root, jobs.fedavg(sites=1), app)), gain=1)
    assert "was lost" not in federation.log("site-1")


@pytest.mark.parametrize("policy", blocks("docs/site/launchers.md", "toml"), ids=["sandbox", "apptainer", "slurm"])
def test_each_launcher_s_policy_is_read(shell, tmp_path, policy):
    shell("fedferry provision kits --server 127.0.0.1:1 --sites a")
    (tmp_path / "kits/a/local/policy.toml").write_text(policy)
    assert json.loads(shell("fedferry review kits/a --json"))["ok"]
    (tmp_path / "kits/a/local/policy.toml").write_text(policy.replace("kind", "kinds"))
    assert "kinds" in json.loads(shell("fedferry review kits/a --json || true"))["error"]
