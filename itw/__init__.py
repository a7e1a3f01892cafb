"""Train a PyTorch model on one process or a cluster, with the same result on every engine."""

import ast
from importlib import import_module
from importlib.resources import files
from typing import Any

from itw import messages  # noqa: F401  Sets the logger up now, so that later settings win.
from itw._compat import require_supported_torch

require_supported_torch()

__version__ = "0.1.0"

# Names load on first use, so that `import itw` and `itw --help` do not pay for torch.
_STUB = ast.parse(files(__name__).joinpath("__init__.pyi").read_text(encoding="utf-8")).body
_HOMES = {n.names[0].name: str(n.module) for n in _STUB if isinstance(n, ast.ImportFrom)}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'itw' has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return import_module(f"{__name__}.{name}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
