"""Python runs this as it starts in a native trainer, and only there. It has `nvflare.client` served by fedferry."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence


class NvflareFinder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name.partition(".")[0] != "nvflare":
            return None
        if importlib.util.find_spec("fedferry") and importlib.util.find_spec("fedferry._nvflare"):
            served = importlib.import_module("fedferry._nvflare")
            spec: importlib.machinery.ModuleSpec | None = served.find_spec(name, self)
            return spec
        is_needed = "FEDFERRY_EXCHANGE" in os.environ or not importlib.machinery.PathFinder.find_spec("nvflare")
        if name == "nvflare" and is_needed:
            advice = f"install the site's release of the fedferry package for {sys.executable}"
            raise ModuleNotFoundError(f"a native trainer gets nvflare.client from fedferry; {advice}", name=name)
        return None


def run_hidden() -> None:
    """Runs the environment's own sitecustomize, which this file hides."""
    elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


# A site that runs within another's trainer would otherwise have the two files run each other without end.
if not any(type(finder).__name__ == "NvflareFinder" for finder in sys.meta_path):
    sys.meta_path.insert(0, NvflareFinder())
    run_hidden()
