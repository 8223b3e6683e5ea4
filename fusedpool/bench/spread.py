"""Whether a measured figure meets its target, given how much it varies."""

MET, MISSED, UNCLEAR = "met", "MISSED", "unclear"


def judge(low: float, high: float, target: float) -> str:
    """For a figure, between `low` and `high`, that should be at least `target`."""
    return MET if low >= target else MISSED if high < target else UNCLEAR
