"""KV page, sliding-window and Mamba state pools for LLM servers, on fused device kernels."""

from fusedpool.kernels.backends import BackendError
from fusedpool.kernels.markers import count_mismatches, fill_slots, warm_up
from fusedpool.pools.admission import AdmissionBudget, Quote
from fusedpool.pools.blocks import KVLayout, StateLayout
from fusedpool.pools.faults import PoolFault
from fusedpool.pools.leaks import Balance
from fusedpool.pools.page import PagePool
from fusedpool.pools.sessions import Holding, Sessions
from fusedpool.pools.state import StatePool
from fusedpool.pools.stats import PoolStats, RingStats
from fusedpool.pools.unified import UnifiedPool
from fusedpool.pools.window import WindowPool
from fusedpool.profiles.ranges import profile_ranges

__version__ = "0.1.0"

__all__ = [
    "AdmissionBudget",
    "BackendError",
    "Balance",
    "Holding",
    "KVLayout",
    "PagePool",
    "PoolFault",
    "PoolStats",
    "Quote",
    "RingStats",
    "Sessions",
    "StateLayout",
    "StatePool",
    "UnifiedPool",
    "WindowPool",
    "count_mismatches",
    "fill_slots",
    "profile_ranges",
    "warm_up",
]
