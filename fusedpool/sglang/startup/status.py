"""What can be known about the plugin without importing SGLang or starting an engine."""

import os
import re
from importlib import metadata, util
from pathlib import Path

from fusedpool.sglang.startup import fingerprint

TESTED_VERSIONS = ("1.0.1",)
GROUP = "sglang.srt.plugins"
NAME = "fusedpool"
_MOST_NAMED = 3  # of the changes, in a reason: it is a log line and a metric's label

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


def sglang_folder() -> Path | None:
    """Where `import sglang` would find it."""
    spec = util.find_spec("sglang")
    return Path(spec.origin).parent if spec and spec.origin else None


def untested(version: str | None, *, most_named: int | None = _MOST_NAMED) -> str | None:
    """Why the plugin may not serve this version of SGLang, or None.

    A later release of the same major version, or any development build, passes if its fingerprints are unchanged.
    """
    if version is not None and _is_tested(version):
        return None
    reason = f"SGLang {version or 'of unknown version'} is untested (tested: {', '.join(TESTED_VERSIONS)})"
    if version is None or not _may_match(version):
        return reason
    if (folder := sglang_folder()) is None:
        return f"{reason}, and its source was not found"
    if not (changed := fingerprint.changes(folder)):
        return None
    named = changed[:most_named]
    more = f" and {len(changed) - len(named)} more, which `fusedpool doctor` lists" * (named != changed)
    return f"{reason}, and has changed code that fusedpool relies on: {', '.join(named)}{more}"


def describe() -> str:
    """One line on whether a server started in this environment would load the plugin."""
    version = sglang_version()
    if version is None:
        return "SGLang is not installed"
    if reason := untested(version, most_named=None):
        return f"{reason}, so the plugin steps aside"
    if reason := _kept_out():
        return f"SGLang {version}; {reason}"
    trust = "tested" if _is_tested(version) else f"the same as {TESTED_VERSIONS[-1]} where fusedpool relies on it"
    return f"SGLang {version}, {trust}; the plugin is installed and on"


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


def _is_tested(version: str) -> bool:
    return version.partition("+")[0] in TESTED_VERSIONS  # A local build tag makes no difference.


def _may_match(version: str) -> bool:
    release, tested = _release(version), _release(TESTED_VERSIONS[-1])
    # A build from source may not know its release, and calls itself 0.0.0.dev0.
    return ".dev" in version.partition("+")[0] or (release[:1] == tested[:1] and release >= tested)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]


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
