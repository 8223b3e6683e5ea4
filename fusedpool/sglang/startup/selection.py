"""Decides which features serve on this rank. A feature that cannot is turned off with a reason, and stock serves."""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from textwrap import shorten
from typing import Any

from fusedpool.sglang.features import Feature, Uncovered
from fusedpool.sglang.protocols import BuiltPools
from fusedpool.sglang.startup import fingerprint, status
from fusedpool.sglang.startup.catalog import FEATURES, Traits, features_used_by, with_dependents
from fusedpool.sglang.startup.vote import Undecided, ask_other_ranks

logger = logging.getLogger("fusedpool")
_LONGEST_REASON = 300  # characters, since it is a log line and a metric's label


class Selection:
    """Nothing of SGLang's behaves differently until `commit`, but for the sizes that a feature has asked for."""

    def __init__(self) -> None:
        self.on: dict[str, Feature] = {}
        self.off: dict[str, str] = {}  # the features that this server would use, each with the reason
        self._traits = Traits()
        self._used = features_used_by(self._traits)

    def choose(self, configurator: Any) -> None:
        """Keep the features that cover this set-up and this release of SGLang, on every rank."""
        with self._trying(*FEATURES):
            if reason := status.ruled_out():
                raise Uncovered(reason)
            from fusedpool.sglang.startup import coverage

            self._traits = coverage.traits_of(configurator)
            self._used = features_used_by(self._traits)
            self._check_environment(fingerprint.START_UP)
            coverage.check_set_up(configurator)
            self._turn_off(status.switched_off())
            self._try_each(lambda name: self._load(name, configurator))
        self._vote()

    def prepare(self, built: BuiltPools) -> None:
        """Do all that can fail, and keep the features that came through it on every rank."""
        if not self.on:
            return
        with self._trying(*FEATURES):
            from fusedpool.sglang.startup import coverage

            coverage.check_allocator(built.token_to_kv_pool_allocator)
            self._try_each(lambda name: self.on[name].prepare(built))
            self._install_hooks()
            if not status.is_tested(status.sglang_version()):
                self._try_each(lambda name: self.on[name].compare_with_stock())
        self._vote()

    def commit(self, built: BuiltPools) -> None:
        """Switch the features on, and say so in the log, `/server_info` and `/metrics`."""
        if problem := status.unmet_demand(self.off):
            raise RuntimeError(problem)
        # A feature goes before those that it needs, since it may reshape their tables or bring its own kind of state.
        if features := list(reversed(self.on.values())):
            built.token_to_kv_pool_allocator.fusedpool_features = features
        for feature in features:
            feature.commit(built)
        self.log()
        try:
            from fusedpool.sglang.startup.rank import Rank

            Rank(self.on, self.off, self._reason()).publish_on(built.token_to_kv_pool_allocator)
        except Exception as error:  # A release that is ruled out may have none of what that needs, and must start.
            logger.warning("fusedpool cannot publish its status: %s", one_line(error))

    def turn_all_off(self, reason: str) -> None:
        self._turn_off(dict.fromkeys(FEATURES, reason))

    def log(self) -> None:
        unasked = status.unasked(self.off)
        if not self.on:
            logger.log(logging.WARNING if unasked else logging.INFO, "fusedpool inactive: %s", self._reason())
            return
        notes = [note for feature in self.on.values() if (note := feature.describe())]
        logger.info("fusedpool active: %s", "; ".join([*notes, f"features {', '.join(self.on)}"]))
        for name, reason in self.off.items():
            logger.log(logging.WARNING if name in unasked else logging.INFO, "fusedpool %s is off: %s", name, reason)

    def _load(self, name: str, configurator: Any) -> None:
        with suppress(ImportError):  # It is raised again below, unless the environment's objection says more.
            if not feature_class(name).applies():
                self._used.remove(name)
                return
        self._check_environment(name)
        self.on[name] = feature_class(name)(configurator, self._traits)

    def _check_environment(self, name: str) -> None:
        if reason := status.objection(name, self._traits):
            raise Uncovered(shorten(reason, _LONGEST_REASON, placeholder=" and more, which `fusedpool doctor` lists"))

    def _install_hooks(self) -> None:
        from fusedpool.sglang.startup.hooks import common_hooks, install

        hooks = {name: feature.hooks() for name, feature in self.on.items()}
        common = common_hooks(self._traits) if hooks else {}
        for target in install(common, *hooks.values()):
            users = [name for name in hooks if target in hooks[name] or target in common]
            self._turn_off(dict.fromkeys(users, f"the hook on {target} did not take"))

    def _try_each(self, step: Callable[[str], None]) -> None:
        """Take each feature that is not off through `step`, and turn off those for which it fails."""
        for name in list(self._used):
            if name not in self.off:
                with self._trying(name):
                    step(name)

    @contextmanager
    def _trying(self, *names: str) -> Iterator[None]:
        """Turn these features off if the block fails."""
        try:
            yield
        except Uncovered as uncovered:
            self._turn_off(dict.fromkeys(names, str(uncovered)))
        except Exception as error:  # a compiler, a driver, memory: stock needs none of what has failed
            logger.debug("fusedpool could not start", exc_info=True)
            self._turn_off(dict.fromkeys(names, f"start-up failed: {one_line(error)}"))

    def _vote(self) -> None:
        try:
            self._turn_off(ask_other_ranks(self.off, all_off=not self.on))
        except Undecided:
            raise
        except Exception as error:
            self.turn_all_off(f"the ranks could not compare notes: {one_line(error)}")

    def _turn_off(self, reasons: dict[str, str]) -> None:
        self.off = with_dependents(reasons | self.off, self._used)
        self.on = {name: self.on[name] for name in self.on if name not in self.off}

    def _reason(self) -> str | None:
        """Why no feature serves, or None."""
        return None if self.on else status.joined(self.off)


def feature_class(name: str) -> type[Feature]:
    """A feature is imported only once it is wanted, since its imports from SGLang may fail."""
    kind: type[Feature] = pkgutil.resolve_name(f"fusedpool.sglang.features.{name}.hooks:FEATURE")
    return kind


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_LONGEST_REASON]
