"""Serves `nvflare.client` within a native trainer. The site's `sitecustomize` asks here for each `nvflare` module.

The rest comes from NVFlare itself if that is installed. Otherwise the few modules that most scripts use have stand-ins.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

# The module of this package behind each of NVFlare's.
CLIENT = {
    "nvflare.client": "api",
    "nvflare.client.api": "api",
    "nvflare.client.decorator": "api",
    "nvflare.client.tracking": "tracking",
}
# The names in `stand_ins` that each of these has.
STAND_INS = {
    "nvflare.apis.analytix": ["AnalyticsDataType", "LogWriterName"],
    "nvflare.apis.fl_constant": ["FLMetaKey"],
    "nvflare.app_common.abstract.fl_model": ["FLModel", "FLMetaKey", "MetaKey", "ParamsType"],
    "nvflare.app_common.app_constant": ["AlgorithmConstants", "AppConstants", "ModelName", "ValidateType"],
    "nvflare.app_common.np.constants": ["NPConstants"],
}
# The module of this package that lets each `patch()` go on with a job.
ADAPTED = {
    "nvflare.app_opt.hf.api": "hugging_face",
    "nvflare.app_opt.lightning.api": "lightning",
}


def find_spec(name: str, asker: object) -> ModuleSpec | None:
    """None leaves the module to NVFlare itself."""
    real = _real_package(asker)
    if name in CLIENT:
        spec = ModuleSpec(name, ClientLoader(), origin="fedferry", is_package=name == "nvflare.client")
        if real and name == "nvflare.client":
            spec.submodule_search_locations = [str(real / "client")]
        return spec
    # The jobs of an NVFlare server, which have this variable, cannot go on.
    if real and name in ADAPTED and "FEDFERRY_EXCHANGE" not in os.environ:
        file = str(real.parent.joinpath(*name.split(".")).with_suffix(".py"))
        return spec_from_file_location(name, file, loader=AdaptingLoader(name, file))
    if real:
        return None
    is_package = any(served.startswith(f"{name}.") for served in STAND_INS)
    if is_package or name in STAND_INS:
        return ModuleSpec(name, StandInLoader(), origin="fedferry", is_package=is_package)
    raise ModuleNotFoundError(_needs_nvflare(name))


def _needs_nvflare(name: str) -> str:
    command = f"{sys.executable} -m pip install 'nvflare==2.9.*'"
    return f"{name} is a part of NVFlare that fedferry does not stand in for; install NVFlare at this site: {command}"


@functools.cache
def _real_package(asker: object) -> Path | None:
    specs = (finder.find_spec("nvflare", None) for finder in sys.meta_path if finder is not asker)
    # A mere folder of that name has no origin.
    return next((Path(spec.origin).parent for spec in specs if spec and spec.origin), None)


class ClientLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(f"{__name__}.{CLIENT[module.__name__]}")
        vars(module).update({name: getattr(ours, name) for name in ours.__all__})
        vars(module)["__all__"] = ours.__all__
        # For what changes, or is imported only when it is asked for.
        vars(module)["__getattr__"] = ours.late_attribute


class AdaptingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        importlib.import_module(f"{__name__}.{ADAPTED[module.__name__]}").adapt(module)


class StandInLoader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        from fedferry._nvflare import stand_ins

        def lacking(name: str) -> Any:
            # Libraries look for other names in every module, and expect an AttributeError.
            if name[:1].isupper():
                raise ImportError(_needs_nvflare(f"{module.__name__}.{name}"))
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module).update({name: getattr(stand_ins, name) for name in STAND_INS.get(module.__name__, [])})
        vars(module)["__getattr__"] = lacking
