"""Optional libraries, imported where they are used."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """The module, or an ImportError that names the extra which installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"This needs {module}: pip install 'ringfeed[{extra}]'", name=module) from error
