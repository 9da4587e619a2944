"""Scripts under NVFlare's two `patch()`es, in a job that goes on. `cargo xtask conformance` runs these."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "conformance"
# Until the test has made the file `go`, the trainer ends before its third round.
STOP = """\
while flare.is_running():
    if nvflare.client.receive().current_round == 2 and not os.path.exists(os.environ["GO"]):
        raise SystemExit(3)
"""
SCHEDULED = """optimizer = torch.optim.Adam(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)]"""
CASES = {
    "hugging-face": ("hf_client.py", "tiny_gpt.TinyGpt", {}),
    "lightning": (
        "lightning_client.py",
        "net.Net",
        {"return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)": SCHEDULED},
    ),
    "lightning-steps": ("lightning_client.py", "net.Net", {"max_epochs=1": "max_steps=3"}),
}


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_a_patched_trainer_goes_on_as_if_it_had_not_stopped(case, tmp_path, monkeypatch):
    from safetensors.torch import save_file

    script, model, changes = CASES[case]
    shutil.copytree(SCRIPTS, tmp_path / "app")
    text = "import os, nvflare.client\n" + (SCRIPTS / script).read_text()
    for old, new in (changes | {"while flare.is_running():\n": STOP}).items():
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "app" / script).write_text(text)
    monkeypatch.syspath_prepend(SCRIPTS)
    module, name = model.split(".")
    start = getattr(__import__(module), name)().state_dict()
    save_file({key: it.clone() for key, it in start.items()}, tmp_path / "start.safetensors")
    keys = {"name": "job", "model": "start.safetensors", "rounds": 4, "sites": ["site-1"], "app": "app"}
    keys |= {"trainer": ["python3", script], "format": "pytorch"}
    (tmp_path / "job.toml").write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items()))

    def run(out):
        programs = f"{os.environ['FEDFERRY_VENV']}/bin"
        variables = {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": sysconfig.get_path("purelib")}
        command = [f"{programs}/fedferry", "run", "job.toml", "--out", out]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables | {"GO": str(tmp_path / "go")})

    assert run("stopped").returncode == 1
    (tmp_path / "go").touch()
    assert [run(out).returncode for out in ("stopped", "straight")] == [0, 0]
    stopped, straight = ((tmp_path / out / "model.safetensors").read_bytes() for out in ("stopped", "straight"))
    assert stopped == straight
