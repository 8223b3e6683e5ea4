"""What can be known about the plugin without importing SGLang or starting an engine."""

import os
from importlib import metadata

TESTED_VERSIONS = ("1.0.1",)
GROUP = "sglang.srt.plugins"
NAME = "fusedpool"

DISABLE, STRICT, BACKEND = "FUSEDPOOL_DISABLE", "FUSEDPOOL_STRICT", "FUSEDPOOL_BACKEND"
DISABLE_RESERVE, STOP_ON_FAULT = "FUSEDPOOL_DISABLE_RESERVE", "FUSEDPOOL_STOP_ON_FAULT"
VARIABLES = (DISABLE, STRICT, BACKEND, DISABLE_RESERVE, STOP_ON_FAULT)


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
    if reason := untested(version):
        return f"{reason}, so the plugin steps aside"
    reason = _kept_out()
    return f"SGLang {version}; {reason}" if reason else f"SGLang {version}, tested; the plugin is installed and on"


def unmet_settings() -> list[str]:
    """What the environment asks of the plugin that a server would not do."""
    reason = "SGLang is not installed" if sglang_version() is None else untested(sglang_version()) or _kept_out()
    if reason is None:
        return []
    asked = [variable for variable in (STRICT, STOP_ON_FAULT) if switched_on(variable)]
    asked += [BACKEND] * bool(os.environ.get(BACKEND)) + ["SGLANG_PLUGINS"] * (NAME in _allowed_plugins())
    if switched_on(DISABLE):  # That is meant to override the rest, but for a demand that the plugin serve.
        asked = [variable for variable in asked if variable == STRICT]
    return [f"{variable} asks for the plugin, but {reason}" for variable in asked]


def _allowed_plugins() -> list[str]:
    return [name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",") if name.strip()]


def _kept_out() -> str | None:
    if not metadata.entry_points(group=GROUP, name=NAME):
        return "the plugin's entry point is not installed, so run `pip install .` here"
    if switched_on(DISABLE):
        return f"the plugin is turned off by {DISABLE}"
    if os.environ.get("SGLANG_PLUGINS") and NAME not in _allowed_plugins():
        return "the plugin is left out of SGLANG_PLUGINS"
    if switched_on("SGLANG_DEBUG_MEMORY_POOL"):
        return "the plugin steps aside for SGLANG_DEBUG_MEMORY_POOL"
    return None
