"""What rocprofv3's records mean, in whichever of its three formats they come."""

from collections.abc import Hashable

from fusedpool.profiles.timeline import Call, Kernel, Timeline

_UNNAMED = ("roctxThreadRangeA", "roctxProcessRangeA")
_NAMES_LOST = "the ranges have lost their names, as they do in the CSVs of an older `rocpd convert`; summarize the .db"


def add_region(
    timeline: Timeline, domain: str, name: str, start: int, end: int, thread: Hashable, link: Hashable
) -> None:
    """A span on a host thread: a HIP call, a range, or a call to another library, which is left out."""
    domain = domain.upper()
    if domain.startswith("HIP"):
        timeline.calls.append(Call(name, start, end, thread, link or None))
    elif domain.startswith("MARKER_CORE") and end > start and name != "roctxGetThreadId":  # A mark has no length.
        timeline.add_range(name, start, end, thread)
        if name in _UNNAMED:
            timeline.warnings.add(_NAMES_LOST)


def add_kernel(timeline: Timeline, name: str, start: int, end: int, link: Hashable) -> None:
    timeline.kernels.append(Kernel(name.removesuffix(".kd"), start, end, link or None))
