"""What can be known about the plugin without importing SGLang or starting an engine."""

import os
import re
from collections.abc import Mapping
from importlib import metadata, util
from pathlib import Path

from fusedpool.sglang.startup import fingerprint
from fusedpool.sglang.startup.catalog import ALL_TRAITS, FEATURES, Traits, features_used_by, with_dependents

TESTED_VERSIONS = ("1.0.1",)
GROUP = "sglang.srt.plugins"
NAME = "fusedpool"
_PLAIN = Traits({"static"})  # a dense server's

DISABLE, STRICT, BACKEND = "FUSEDPOOL_DISABLE", "FUSEDPOOL_STRICT", "FUSEDPOOL_BACKEND"
DISABLE_FEATURES, DISABLE_RESERVE = "FUSEDPOOL_DISABLE_FEATURES", "FUSEDPOOL_DISABLE_RESERVE"
STOP_ON_FAULT = "FUSEDPOOL_STOP_ON_FAULT"
VARIABLES = (DISABLE, STRICT, BACKEND, DISABLE_FEATURES, DISABLE_RESERVE, STOP_ON_FAULT)


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def switched_off() -> dict[str, str]:
    """The features that the user has turned off, each with the variable that did it."""
    if switched_on(DISABLE):
        return dict.fromkeys(FEATURES, f"{DISABLE} is set")
    off = dict.fromkeys(_named_features(), f"{DISABLE_FEATURES} names it")
    if switched_on(DISABLE_RESERVE):
        off["admission"] = f"{DISABLE_RESERVE} is set"
    return off


def unasked(off: Mapping[str, str]) -> dict[str, str]:
    """Of the features that are `off`, those that the user has not turned off, nor one that they need."""
    asked = with_dependents(switched_off(), off)
    return {name: reason for name, reason in off.items() if name not in asked}


def unmet_demand(off: Mapping[str, str]) -> str | None:
    """Why a server must not start with these features off, if FUSEDPOOL_STRICT is set."""
    if switched_on(STRICT) and (missing := unasked(off)):
        return f"{STRICT} is set, and fusedpool cannot serve in full: {joined(missing)}"
    return None


def joined(reasons: Mapping[str, str]) -> str:
    if len(set(reasons.values())) == 1 and len(reasons) > 1:
        return next(iter(reasons.values()))
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())


def misspelt_feature() -> str | None:
    for name in _named_features():
        if name not in FEATURES:
            return f"{DISABLE_FEATURES} names {name!r}, and the features are {', '.join(FEATURES)}"
    return None


def sglang_version() -> str | None:
    try:
        return metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return None


def sglang_folder() -> Path | None:
    """Where `import sglang` would find it."""
    spec = util.find_spec("sglang")
    return Path(spec.origin).parent if spec and spec.origin else None


def is_tested(version: str | None) -> bool:
    return version is not None and version.partition("+")[0] in TESTED_VERSIONS  # A local build tag is ignored.


def ruled_out() -> str | None:
    """Why no feature may serve, whatever the set-up."""
    return f"{DISABLE} is set" if switched_on(DISABLE) else untested(sglang_version())


def untested(version: str | None) -> str | None:
    """Why no feature may serve this version of SGLang, or None.

    A later release of the same major version, or any development build, is left for `objection` to judge by its code.
    """
    if is_tested(version):
        return None
    reason = f"SGLang {version or 'of unknown version'} is untested (tested: {', '.join(TESTED_VERSIONS)})"
    if version is None or not _may_match(version):
        return reason
    return None if sglang_folder() else f"{reason}, and its source was not found"


def objection(feature: str, traits: Traits) -> str | None:
    """Why this environment keeps `feature` out of a server with these traits, although the user has not asked that."""
    if feature == "pools" and switched_on("SGLANG_DEBUG_MEMORY_POOL"):
        return "SGLANG_DEBUG_MEMORY_POOL asks for the stock allocators' own assertions"
    version, folder = sglang_version(), sglang_folder()
    if is_tested(version) or folder is None or not (changed := fingerprint.changes(folder, feature, traits)):
        return None
    return f"SGLang {version} has changed code that it relies on: {', '.join(changed)}"


def not_loaded() -> str | None:
    """Why no server that is started in this environment would use the plugin."""
    return _unfit_release() or _kept_out()


def describe() -> str:
    """One line on whether a server started in this environment would load the plugin."""
    version = sglang_version()
    if reason := _unfit_release():
        return reason if version is None else f"{reason}, so the plugin steps aside"
    if reason := _kept_out():
        return f"SGLang {version}; {reason}"
    trust = "tested" if is_tested(version) else f"compared with {TESTED_VERSIONS[-1]} feature by feature"
    return f"SGLang {version}, {trust}; the plugin is installed and on"


def describe_features() -> dict[str, str | None]:
    """Why each feature is off, in every server or in some, or None. Empty if the plugin cannot load."""
    if not_loaded():
        return {}
    off = _objections(_PLAIN) | switched_off()
    off |= with_dependents(off, [*features_used_by(_PLAIN), "state_slots"])
    in_some = {name: f"in some servers, {why}" for name, why in _objections(ALL_TRAITS).items()}
    return {name: off.get(name) or in_some.get(name) for name in FEATURES}


def _objections(traits: Traits) -> dict[str, str]:
    return {name: why for name in FEATURES if (why := objection(name, traits))}


def unmet_settings() -> list[str]:
    """What the environment asks of the plugin that a server would not do."""
    if problem := misspelt_feature():
        return [problem]
    if (reason := not_loaded()) is None:
        demand = unmet_demand(with_dependents(_objections(_PLAIN), features_used_by(_PLAIN)))
        return [demand] if demand else []
    asks = {STRICT: switched_on(STRICT)}
    if not switched_on(DISABLE):  # That is meant to override the rest, but for a demand that the plugin serve.
        asks[STOP_ON_FAULT], asks[BACKEND] = switched_on(STOP_ON_FAULT), bool(os.environ.get(BACKEND))
        asks["SGLANG_PLUGINS"] = NAME in _allowed_plugins()
    return [f"{variable} asks for the plugin, but {reason}" for variable, asked in asks.items() if asked]


def _named_features() -> list[str]:
    return os.environ.get(DISABLE_FEATURES, "").lower().replace("-", "_").replace(",", " ").split()


def _may_match(version: str) -> bool:
    release, tested = _release(version), _release(TESTED_VERSIONS[-1])
    # A build from source may not know its release, and calls itself 0.0.0.dev0.
    return ".dev" in version.partition("+")[0] or (release[:1] == tested[:1] and release >= tested)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]


def _allowed_plugins() -> list[str]:
    return [name.strip() for name in os.environ.get("SGLANG_PLUGINS", "").split(",") if name.strip()]


def _unfit_release() -> str | None:
    version = sglang_version()
    return (untested(version) or objection(fingerprint.START_UP, Traits())) if version else "SGLang is not installed"


def _kept_out() -> str | None:
    if not metadata.entry_points(group=GROUP, name=NAME):
        return "the plugin's entry point is not installed, so run `pip install .` here"
    if switched_on(DISABLE):
        return f"the plugin is turned off by {DISABLE}"
    if os.environ.get("SGLANG_PLUGINS") and NAME not in _allowed_plugins():
        return "the plugin is left out of SGLANG_PLUGINS"
    return None
