"""Whether the vendor's SDK and devices are here."""

import os
import warnings
from importlib import import_module, util
from typing import Any

from rbln_cli.errors import RblnError

VERSION = "0.12.0"
INSTALL = f"""\
  pip install --extra-index-url https://download.pytorch.org/whl/cpu optimum-rbln=={VERSION}
  pip install --extra-index-url https://pypi.rbln.ai/simple/ rebel-compiler=={VERSION}
The second needs an approved Rebellions account. optimum-rbln pins torch==2.13.0+cpu, from \
PyTorch's own CPU index, so it cannot share an environment with target cuda."""


def missing() -> list[str]:
    """The packages to install. As for the vendor, version 0.12.0.post1 counts as 0.12.0."""
    from packaging.version import Version

    packages = []
    version = installed("optimum-rbln")
    if not version or Version(version).base_version != VERSION:
        packages.append(f"optimum-rbln {VERSION}" + (f" (not {version})" if version else ""))
    if not util.find_spec("rebel"):
        packages.append("rebel-compiler")
    return packages


def installed(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def devices() -> list[str]:
    """Each device's name, by id."""
    if not util.find_spec("rebel"):
        return []
    try:
        rebel = import_module("rebel")
        count = rebel.device_count() if rebel.npu_is_available(0) else 0
        return [rebel.get_npu_name(id) for id in range(count)]
    except (ImportError, OSError, RuntimeError):  # installed, but without its driver
        return []


def vendor_class(architecture: str) -> Any:
    """The concrete class, since the RBLNAuto classes run a checkpoint's remote code."""
    if absent := missing():
        raise RblnError(
            f"target npu needs {' and '.join(absent)}. Install with:\n{INSTALL}\n"
            "Without them, compile with --target cpu, and then name the artifact's folder."
        )
    os.environ.setdefault("OPTIMUM_RBLN_VERBOSE", "error")
    try:
        with warnings.catch_warnings(action="ignore"):
            return getattr(import_module("optimum.rbln"), f"RBLN{architecture}")
    except (ImportError, OSError, RuntimeError) as error:
        raise RblnError(
            f"the NPU's SDK does not load: {error}. Install it with:\n{INSTALL}"
        ) from None
