"""The prefix cache: a tree of the tokens that requests have left, as in SGLang.

A prompt resumes from the longest prefix that has all it needs: the pages, the last window of window pages, and on a
Mamba model a checkpoint at that very token. The trace's keys say which requests share a prefix. Tokens without a key
are cached too: no prompt can match them, but they push other prefixes out.
"""

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from fusedpool.kernels.layout import cdiv
from fusedpool.replay.batch import Batch
from fusedpool.replay.config import Config
from fusedpool.replay.eviction import Evictor
from fusedpool.replay.memory import Memory, Room
from fusedpool.replay.prefix import Piece, Prefix
from fusedpool.replay.trace import Ints, Trace


class Match(NamedTuple):
    cached_len: int = 0  # the tokens that need no prefill
    shared_len: int = 0  # the tokens that the tree has. Past `cached_len`, their window or checkpoint is missing.
    load: Room = Room()  # what it takes to load the prefix back from the host


class PrefixCache:
    """A request holds its prefix's pages, last window and checkpoint until it leaves or unlocks them."""

    def __init__(self, trace: Trace, config: Config, memory: Memory) -> None:
        self._trace, self._config, self._memory = trace, config, memory
        self._keys = trace.prefixes if config.caches(trace) and trace.prefixes else ()
        self.evictor = Evictor(config, memory)
        self._root = Prefix(None, None, np.zeros(0, np.int64), 0, 0, 0, Piece(-1, None))
        self._held: dict[int, Prefix] = {}  # by request
        self._shared_ends: set[int | None] = set()  # the keys at which shared prefixes are known to end
        self.barred: set[int] = set()  # requests that fit only without the memory that a cached prefix would hold
        self.held_tokens = 0  # of the prefixes that requests hold, each counted once
        self.load_backs = 0

    @property
    def is_on(self) -> bool:
        return bool(self._keys)

    def named_len(self, request: int) -> int:
        """How many of a request's tokens have keys, in whole pages. Of a session's turns, only the first is cached."""
        if not self.is_on or request in self.barred:
            return 0
        trace, config = self._trace, self._config
        num_blocks = len(self._keys[request])
        if config.turns > 1:
            num_blocks = min(num_blocks, int(trace.prompts[request]) // config.turns // trace.block_tokens)
        return num_blocks * trace.block_tokens // config.page_size * config.page_size

    def stand_in_len(self, request: int) -> int:
        """Where a prompt that continues the request finds its end, or 0.

        A request's last tokens have no keys, so its last key stands in for them, unless that ends a shared prefix.
        """
        return 0 if self._last_key(request) in self._shared_ends else self.named_len(request)

    def note_together(self, requests: list[int]) -> None:
        """None of one pass's requests continues another, so a last key that two of them have ends a shared prefix."""
        if self.is_on and len(requests) > 1:
            self._shared_ends.update(key for key, count in Counter(map(self._last_key, requests)).items() if count > 1)

    def block_keys(self, request: int, length: int) -> list[int]:
        """A key for each place within `length` tokens where a checkpoint can be, as far as the trace names them."""
        grid = self._config.checkpoint_grid
        ends = np.arange(grid, min(length, self.named_len(request)) + 1, grid)
        if not len(ends):
            return []
        keys: list[int] = (self._keys[request][(ends - 1) // self._trace.block_tokens] ^ ends << 32).tolist()
        return keys

    def held_by(self, request: int) -> Prefix | None:
        return self._held.get(request)

    def match(self, request: int, most_tokens: int) -> Match:
        """Hold the longest prefix of up to `most_tokens` that the request can resume from."""
        page = self._config.page_size
        end, shared = min(most_tokens // page * page, self.named_len(request)), self._root
        while child := self._shared_child(shared, request, end):
            shared = child
        self._hold(request, shared)  # Like SGLang's, a match makes all that it passes recently used.
        prefix = next(filter(self._can_resume_from, shared.chain()), self._root)
        self._hold(request, prefix)
        self.evictor.touch_window(prefix)
        if prefix.state:
            self.evictor.evict_last([prefix])
            prefix.state_users.add(request)
            self.evictor.update(prefix)
        away = [link for link in prefix.chain() if link.pages.slots is None]
        load = Room(sum(link.num_tokens for link in away), sum(link.num_window_tokens for link in away))
        return Match(prefix.end, shared.end, load)

    def restore(self, one: Batch) -> bool:
        """Give a new request what it matched, loading back what is on the host. False if that does not fit."""
        request = int(one.ids[0])
        prefix = self._held[request]
        for link in reversed(prefix.chain()):
            self.load_backs += link.pages.slots is None
            if not self._memory.attach(int(one.rows[0]), link):
                return False
            self.evictor.update(link)
        if prefix.state:
            self.load_backs += prefix.state.slots is None
        if self._memory.markers:
            self._memory.markers.restore_state(one, prefix)
        return True

    def insert(self, one: Batch, end: int) -> Prefix | None:
        """Take over a request's pages up to `end`, which the request goes on using. Return their prefix, or None.

        The prefix keeps one window of window pages. Where the tree has the same tokens already, one copy is freed.
        """
        request, config = int(one.ids[0]), self._config
        end = end // config.page_size * config.page_size
        if not self.is_on or request in self.barred or end <= one.starts[0]:
            return None
        named_len = self.named_len(request)
        if config.turns > 1 and end > named_len:  # A session keeps its later turns to itself.
            return None
        if config.windowed:
            self._memory.evict(one, np.array([end - config.window_behind]))
        prefix = self._held.get(request, self._root)
        while prefix.end < end:
            stop = min(end, named_len) if prefix.end < named_len else end
            prefix = self._take_over(one, prefix, stop, is_named=prefix.end < named_len)
        self._hold(request, prefix)
        self.evictor.touch_window(prefix)
        return prefix

    def add_state(self, prefix: Prefix, request: int) -> None:
        """Give a prefix the request's checkpoint, for which a slot must be free."""
        if not prefix.state:
            prefix.state = self._memory.new_state(request, prefix.end)
            self.evictor.update(prefix)

    def unlock_state(self, request: int) -> None:
        """Let the checkpoint that the request has resumed from be evicted."""
        if (prefix := self._held.get(request)) and request in prefix.state_users:
            prefix.state_users.discard(request)
            self.evictor.update(prefix)

    def locks_window(self, request: int) -> bool:
        return request in self._held.get(request, self._root).window_users

    def unlock_window(self, request: int) -> None:
        """The request has decoded past its prefix's window, so those window pages may be evicted."""
        for link in self._held.get(request, self._root).chain():
            link.window_users.discard(request)
            self.evictor.update(link)

    def let_go(self, request: int) -> None:
        self._hold(request, self._root)

    def clear(self) -> None:
        """Free everything. No request may hold a prefix."""
        for prefix in list(self._root.children.values()):
            self.evictor.drop(prefix, prefix.pages)

    def _last_key(self, request: int) -> int | None:
        length = self.named_len(request)
        return int(self._keys[request][(length - 1) // self._trace.block_tokens]) if length else None

    def _can_resume_from(self, prefix: Prefix) -> bool:
        config = self._config
        if config.stateful and not prefix.state:
            return False
        return not config.windowed or prefix.has_window(config.window_behind)

    def _name(self, keys: Ints, start: int) -> Hashable:
        """A node is named by the key of its first page's last token."""
        return int(keys[(start + self._config.page_size - 1) // self._trace.block_tokens])

    def _shared_child(self, parent: Prefix, request: int, end: int) -> Prefix | None:
        """The child that the request's first `end` tokens go on with, split where the two differ."""
        if parent.end >= end:
            return None
        keys, block, page = self._keys[request], self._trace.block_tokens, self._config.page_size
        if not (child := parent.children.get(self._name(keys, parent.end))):
            return None
        end = min(end, child.end)
        blocks = slice(child.start // block, cdiv(end, block))
        num_same = int(np.count_nonzero(child.keys[blocks] == keys[blocks]))  # They differ from some block on.
        position = min((blocks.start + num_same) * block, end) // page * page
        if position == child.end:
            return child
        front = child.split(position, self._name(child.keys, position))
        self.evictor.update(child)
        return front

    def _take_over(self, one: Batch, parent: Prefix, end: int, *, is_named: bool) -> Prefix:
        """Take the request's next pages after `parent`, up to `end` at most, and return their node."""
        request = int(one.ids[0])
        child = self._shared_child(parent, request, end) if is_named else None
        if child and max(child.start, one.evicted[0]) < child.window_start < child.end:
            # The window pages that the request brings back are a node of their own, which is locked and evicted alone.
            child = self._shared_child(parent, request, child.window_start)
        if child:
            end = child.end
        window_start = min(int(one.evicted[0]), end) if self._config.windowed else end
        if not child:
            keys = self._keys[request]
            name = self._name(keys, parent.end) if is_named else object()
            pages = Piece(request, self._memory.give_pages(one, end))
            child = parent.children[name] = Prefix(parent, name, keys, parent.end, window_start, end, pages)
        elif child.pages.slots is not None and child.window_start <= window_start:
            self._memory.drop_pages(one, child)
        else:  # The request's copy is better: the tree's is on the host, or has fewer window pages.
            if child.pages.slots is not None:
                self._memory.unload(child, child.pages, save=False)
            child.pages.writer, child.pages.slots = request, self._memory.give_pages(one, end)
            child.window_start = window_start
        return child

    def _hold(self, request: int, prefix: Prefix) -> None:
        """Make `prefix` the one that the request holds, with its last window."""
        old_chain, chain = self._held.pop(request, self._root).chain(), prefix.chain()
        for link in old_chain:
            for users in (link.users, link.window_users, link.state_users):
                users.discard(request)
            if not link.users:
                self.held_tokens -= link.num_tokens
        for link in chain:
            if not link.users:
                self.held_tokens += link.num_tokens
            link.users.add(request)
            if link.end > prefix.end - self._config.window_behind:
                link.window_users.add(request)
        for link in max(old_chain, chain, key=len):  # One of the two continues the other.
            self.evictor.update(link)
        if chain:
            self._held[request] = prefix
