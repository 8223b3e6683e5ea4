"""What one request costs."""

from dataclasses import dataclass

from fusedpool.admission.counts import Request


@dataclass(frozen=True, kw_only=True)
class Quote:
    """What one request costs, priced once. Token counts are whole pages' worth."""

    total_tokens: int
    """Full-side room to set aside: the rest of the prompt, the reserved output and `shared_tokens`."""
    current_tokens: int
    """The part of `total_tokens` that this chunk allocates, `shared_tokens` included."""
    window_tokens: int
    """Window room to set aside: the most that its prefill adds and, under the decode reserve, the first decode."""
    window_rings: int
    """Where each request has a window ring, 1 for a request that holds no tokens yet; else 0."""
    peak_tokens: int
    """The most that it ever holds on the full side, if it writes all its output."""
    peak_window_tokens: int
    """The most that it ever holds on the window side."""
    state_slots: int = 0
    """The state slots that it has yet to take."""
    shared_tokens: int = 0
    """The KV room that those slots use up: 0 unless pages and states share a unified pool."""
    row: int | None = None
    """Its row in the state pool, if it was quoted with one."""
    request: Request | None = None
    """What the forecast follows, if the budget has a forecaster."""
