"""The plugin's features: which servers use each, and which others it needs. This needs no SGLang."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

# A server's traits say which features it uses, and which of SGLang's code they rely on there.
Traits = frozenset[str]
ALL_TRAITS = frozenset({"window", "mamba", "drafts", "pipeline", "static", "unified", "disaggregated"})


class Entry(NamedTuple):
    used_by: Callable[[Traits], bool]
    needs: tuple[str, ...] = ()  # of those that the server uses


def _admits(traits: Traits) -> bool:
    """Nothing grows on a prefill worker, and a decode worker keeps a reserve of its own.

    A pipeline's stages have unified memories of different sizes, so their forecasts would differ.
    """
    return "disaggregated" not in traits and not traits >= {"pipeline", "unified"}


# Where two features hook one method, the later one's hook is the outer.
FEATURES = {
    "admission": Entry(_admits),
    "pools": Entry(lambda traits: True, needs=("unified", "disaggregation")),
    "unified": Entry(lambda traits: "unified" in traits, needs=("pools",)),
    "disaggregation": Entry(lambda traits: "disaggregated" in traits, needs=("pools",)),
    "fused_step": Entry(lambda traits: True, needs=("pools",)),
    "state_slots": Entry(lambda traits: "mamba" in traits and _admits(traits), needs=("admission", "pools")),
    "conversations": Entry(_admits, needs=("admission",)),
}


def features_used_by(traits: Traits) -> list[str]:
    return [name for name, entry in FEATURES.items() if entry.used_by(traits)]


def with_dependents(off: Mapping[str, str], used: Collection[str]) -> dict[str, str]:
    """Those of the `used` features that are `off` or need one that is, each with its reason."""
    reasons = {name: off[name] for name in used if name in off}
    for _ in used:
        for name in used:
            if missing := [needed for needed in FEATURES[name].needs if needed in reasons]:
                reasons.setdefault(name, f"it needs {missing[0]}, which is off")
    return {name: reasons[name] for name in used if name in reasons}
