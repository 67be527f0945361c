"""The oldest releases of other packages that will do. `pyproject.toml` declares the same ones."""

import re
import sys
from importlib import metadata

from ._errors import refusal

OLDEST = {"torch": (2, 7), "transformers": (5, 21)}


def shortfall(package: str, purpose: str) -> str | None:
    """What is wrong, if the package is installed and too old. It imports nothing."""
    try:
        found = str(getattr(sys.modules.get(package), "__version__", None) or metadata.version(package))
    except metadata.PackageNotFoundError:
        return None
    if tuple(int(number) for number in re.findall(r"\d+", found)[:2]) >= OLDEST[package]:
        return None
    return f"{purpose} needs {package} {_oldest(package)} or later, and this is {found}"


def require(package: str, purpose: str) -> None:
    if fault := shortfall(package, purpose):
        raise refusal(fault, f"pip install '{package}>={_oldest(package)}'")


def _oldest(package: str) -> str:
    return ".".join(map(str, OLDEST[package]))
