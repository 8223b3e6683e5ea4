"""The plugin's features. Each is a folder, with its hooks in `hooks.py` and SGLang's side in `relies_on.toml`.

A hook does nothing but call SGLang until it finds its feature's state on the allocator. So a feature that is turned off
after its hooks went in leaves stock's behaviour.
"""

from typing import Any

from fusedpool.sglang import Hooks
from fusedpool.sglang.protocols import BuiltPools, Scheduler
from fusedpool.sglang.startup.catalog import Traits


class Uncovered(RuntimeError):
    """Why a feature cannot serve."""


class Feature:
    """One feature on one rank. Its methods are called in this order, and any before `commit` may raise `Uncovered`."""

    @staticmethod
    def applies() -> bool:
        """False if the server's options leave it nothing to do."""
        return True

    def __init__(self, configurator: Any, traits: Traits) -> None:
        self.traits = traits

    def before_sizing(self) -> None:
        """Change how SGLang sizes its pools. This must not fail."""

    def prepare(self, built: BuiltPools) -> None:
        """Do all that can fail, and change nothing of SGLang's."""

    def hooks(self) -> Hooks:
        raise NotImplementedError

    def compare_with_stock(self) -> None:
        """On a release of SGLang that was not tested, run the feature beside stock on scratch objects."""

    def undo_sizing(self, built: BuiltPools) -> BuiltPools:
        """Called in place of `commit`, if the feature was turned off after `before_sizing`."""
        return built

    def commit(self, built: BuiltPools) -> None:
        """Change SGLang's objects. This must not fail."""

    def describe(self) -> str | None:
        """Its part of the line that is logged at start-up."""
        return None

    def start(self, scheduler: Scheduler) -> None:
        """Called as the scheduler's event loop starts, before the features that this one needs."""

    def figures(self, scheduler: Scheduler) -> dict[str, Any]:
        """Its part of `/server_info` and `/metrics`."""
        return {}
