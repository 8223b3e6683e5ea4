"""What the prefix cache gives up when a pool is short, and the tier in host memory that it goes to."""

from collections import OrderedDict

import torch

from fusedpool.replay.config import Config
from fusedpool.replay.memory import Memory, Room
from fusedpool.replay.prefix import Piece, Prefix


class _Order:
    """Pieces, the least recently used first, and the sum of the sizes of those that can be evicted."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Piece, tuple[Prefix, int]] = OrderedDict()
        self.total = 0

    def set(self, prefix: Prefix, piece: Piece, size: int, *, locked: bool = False) -> None:
        """A piece that is listed keeps its place, even while it is `locked`. A size of 0 takes it off the list."""
        _, old_size = self.entries.get(piece, (prefix, 0))
        evictable = 0 if locked else size
        self.total += evictable - old_size
        if size:
            self.entries[piece] = prefix, evictable
        else:
            self.entries.pop(piece, None)

    def touch(self, piece: Piece | None) -> None:
        if piece is not None and piece in self.entries:
            self.entries.move_to_end(piece)

    def oldest(self) -> tuple[Prefix, Piece]:
        return next((prefix, piece) for piece, (prefix, size) in self.entries.items() if size)


class Evictor:
    """Evicts the least recently used pages, window pages and checkpoints, each in an order of its own.

    Call `update` whenever a prefix or its users change, for a longer prefix before a shorter one. A prefix then leaves
    the device, and later the host, only after the prefixes that build on it. Pages count as used when their last user
    leaves. Window pages and checkpoints count as used only when they are cached or matched.
    """

    def __init__(self, config: Config, memory: Memory) -> None:
        self._config, self._memory = config, memory
        self._pages, self._windows, self._states, self._host = _Order(), _Order(), _Order(), _Order()
        self.spills = 0

    def evictable(self) -> Room:
        return Room(self._pages.total, self._windows.total, self._states.total)

    def left(self, taken: Room) -> dict[str, int]:
        """What each pool would have free or evictable if so much were taken."""
        return self._memory.left(taken, self.evictable())

    def update(self, prefix: Prefix) -> None:
        pages, state = prefix.pages, prefix.state
        on_device, is_idle = pages.slots is not None, not prefix.users
        self._pages.set(prefix, pages, prefix.num_tokens if on_device and is_idle else 0)
        self._windows.set(prefix, pages, prefix.num_window_tokens if on_device else 0, locked=bool(prefix.window_users))
        self._host.set(prefix, pages, prefix.num_tokens + prefix.num_window_tokens if is_idle and not on_device else 0)
        if state:
            on_device, is_idle = state.slots is not None, not prefix.state_users
            self._states.set(prefix, state, int(on_device), locked=not is_idle)
            self._host.set(prefix, state, self._config.state_tokens if is_idle and not on_device else 0)

    def evict_last(self, prefixes: list[Prefix]) -> None:
        """Put these prefixes' checkpoints at the end of their order."""
        for prefix in prefixes:
            self._states.touch(prefix.state)

    def touch_window(self, prefix: Prefix) -> None:
        """Put the prefix's last window at the end of its order."""
        for link in reversed(prefix.chain()):
            if link.end > prefix.end - self._config.window_behind:
                self._windows.touch(link.pages)

    def evict(self, pool: str) -> bool:
        """Free some memory of the named pool. False if there is none to free."""
        # Window pages go to the host only with their full pages.
        spills_window = pool == "window" and self._config.host_tokens and self._windows.total
        if self._pages.total and (pool in ("full", "unified") or spills_window):
            self._evict_whole(self._pages.oldest()[0])
        elif self._states.total and pool in ("state", "unified"):
            prefix, state = self._states.oldest()
            if self._is_dead_end(prefix):
                self._evict_whole(prefix)
            else:
                self._evict(prefix, state)
        elif self._windows.total and pool in ("window", "unified"):
            prefix, _ = self._windows.oldest()
            if self._is_dead_end(prefix):
                self._evict_whole(prefix)
            else:
                self._memory.evict_window(prefix)
                self.update(prefix)
        else:
            return False
        while self._host.total > self._config.host_tokens:
            self.drop(*self._host.oldest())
        return True

    def make_room(self, needed: Room) -> bool:
        """Evict until so much is free. False if there is too little to evict."""
        while self._config.unified and self._states.total and self._memory.short_of(Room(slots=needed.slots)):
            self.evict("state")  # Each kind of memory gives way first to its own kind.
        while pool := self._memory.short_of(needed):
            if not self.evict(pool):
                return False
        return True

    def drop(self, prefix: Prefix, piece: Piece) -> None:
        """Free a piece for good. With a prefix's pages go its checkpoint and all that builds on it."""
        self._free(prefix, piece)
        if piece is prefix.state:
            prefix.state = None
            return
        assert prefix.parent
        del prefix.parent.children[prefix.name]
        doomed = [prefix]
        for prefix in doomed:
            doomed += prefix.children.values()
            for piece in filter(None, [prefix.state, prefix.pages]):
                self._free(prefix, piece)
            prefix.state = None

    def idle_slots(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The token slots and the state slots on the device that no request uses."""
        pages = [piece.slots for piece in self._pages.entries if piece.slots is not None]
        states = self._states.entries.items()
        return pages, [piece.slots for piece, (_, size) in states if size and piece.slots is not None]

    def _is_dead_end(self, prefix: Prefix) -> bool:
        """Whether the prefix's pages would be of no use without its window or checkpoint, so that they go too."""
        return not (prefix.children or prefix.users or self._config.host_tokens)

    def _evict_whole(self, prefix: Prefix) -> None:
        for piece in (prefix.state, prefix.pages):
            if piece and piece.slots is not None:
                self._evict(prefix, piece)

    def _evict(self, prefix: Prefix, piece: Piece) -> None:
        if not self._config.host_tokens:
            self.drop(prefix, piece)
            return
        self._memory.unload(prefix, piece, save=True)
        self.spills += 1
        self.update(prefix)

    def _free(self, prefix: Prefix, piece: Piece) -> None:
        if piece.slots is not None:
            self._memory.unload(prefix, piece, save=False)
        for order in (self._pages, self._windows, self._states, self._host):
            order.set(prefix, piece, 0)
