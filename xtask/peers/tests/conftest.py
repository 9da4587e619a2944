import shutil

import pytest
from playwright.sync_api import sync_playwright

from federation import Federation
from pages import QUIET, Studio


@pytest.fixture
def federate(tmp_path):
    """Makes a federation. Afterwards its processes are ended, and its logs are shown if the test has failed."""
    made = []

    def make(**settings):
        made.append(Federation(tmp_path, **settings))
        return made[-1]

    yield make
    for federation in made:
        federation.stop()
    for log in [*tmp_path.glob("*.log"), *tmp_path.glob("kits/site-1/*/console.txt")]:
        print(f"--- {log}", *log.read_text().splitlines()[-60:], sep="\n")


@pytest.fixture
def studio(tmp_path):
    studio = Studio(tmp_path)
    yield studio
    studio.close()


@pytest.fixture
def browser():
    with sync_playwright() as playwright:
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        yield playwright.chromium.launch(executable_path=program, args=QUIET)
