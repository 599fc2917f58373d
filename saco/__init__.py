"""Remove unwanted concepts from the Infinity text-to-image model by editing its visual tokens."""

import os
from typing import Any

import lazy_loader

# ONNX Runtime and the Hugging Face hub client send telemetry unless these are set when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# __init__.pyi lists the public names. Each is imported on first use, so the command line starts without PyTorch.
_import_public_name, _, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version  # slow to import

        return version(__name__)
    return _import_public_name(name)
