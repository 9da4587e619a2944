import json
from pathlib import Path

import masks


def test_the_known_answers_are_those_of_the_python_version():
    golden = Path(__file__).parents[3] / "crates/fedferry-tensor/tests/golden/masks-v2.json"
    assert json.loads(golden.read_text()) == masks.vectors()
