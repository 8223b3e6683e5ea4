"""KV page, sliding-window and Mamba state pools for LLM servers, on fused device kernels."""

from fusedpool.admission.budget import AdmissionBudget
from fusedpool.admission.counts import Counts, PoolShape, Request
from fusedpool.admission.forecaster import Forecaster
from fusedpool.admission.quote import Quote
from fusedpool.pools.blocks import KVLayout, StateLayout
from fusedpool.pools.faults import PoolFault
from fusedpool.pools.leaks import Balance
from fusedpool.pools.pages import PagePool
from fusedpool.pools.sessions import Holding, Sessions
from fusedpool.pools.state import StatePool
from fusedpool.pools.stats import PoolStats, RingStats
from fusedpool.pools.unified import UnifiedPool
from fusedpool.pools.window import WindowPool
from fusedpool.profiles.ranges import profile_ranges
from fusedpool.runtime.device import BackendError
from fusedpool.runtime.markers import count_mismatches, fill_slots, warm_up

__version__ = "0.1.0"

__all__ = [
    "AdmissionBudget",
    "BackendError",
    "Balance",
    "Counts",
    "Forecaster",
    "Holding",
    "KVLayout",
    "PagePool",
    "PoolFault",
    "PoolShape",
    "PoolStats",
    "Quote",
    "Request",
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
