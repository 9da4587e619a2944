import pytest

from federation import Federation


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
