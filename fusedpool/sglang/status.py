"""What can be known about the plugin without importing SGLang or starting an engine."""

import os
from importlib import metadata

TESTED_VERSIONS = ("1.0.1",)
GROUP = "sglang.srt.plugins"
NAME = "fusedpool"


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def sglang_version() -> str | None:
    try:
        return metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return None


def untested(version: str | None) -> str | None:
    """Why the plugin may not serve this version of SGLang, or None. A local build tag makes no difference."""
    if version is not None and version.partition("+")[0] in TESTED_VERSIONS:
        return None
    return f"SGLang {version or 'of unknown version'} is untested (tested: {', '.join(TESTED_VERSIONS)})"


def describe() -> str:
    """One line on whether a server started in this environment would load the plugin."""
    version = sglang_version()
    if version is None:
        return "SGLang is not installed"
    allowed = [name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",") if name.strip()]
    if not metadata.entry_points(group=GROUP, name=NAME):
        return f"SGLang {version}; the plugin's entry point is not installed, so run `pip install .` here"
    if switched_on("FUSEDPOOL_DISABLE"):
        return f"SGLang {version}; the plugin is turned off by FUSEDPOOL_DISABLE"
    if allowed and NAME not in allowed:
        return f"SGLang {version}; the plugin is left out of SGLANG_PLUGINS"
    if reason := untested(version):
        return f"{reason}, so the plugin steps aside"
    return f"SGLang {version}, tested; the plugin is installed and on"
