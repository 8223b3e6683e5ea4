import pytest

from fusedpool.replay.config import Config
from fusedpool.replay.flags import sglang_flags
from fusedpool.replay.trace import burst
from tests.replay.replays import replay


def flags_for(shape="3x8x8", **options):
    trace = burst(shape)
    flags = sglang_flags(trace, Config(**options), replay(trace, **options))
    return {f"--{name}": value for name, _, value in (flag.strip().partition(" ") for flag in flags.split("--")[1:])}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((4800, 1600), (4800, 1600 + 3 * 128)),  # Each of the three evicts late.
        ((100_000, 29_008), (100_000, 29_008 + 3 * 128)),
        ((1600, 48), (1600, 96 + 3 * 128)),  # a window and two pages at least
        ((1600, 1504), (1600, 1600)),
        ((160, 320), (320, 320)),
    ],
)
def test_sglang_gets_a_window_pool_with_room_for_late_eviction_within_its_own_limits(ours, theirs):
    flags = flags_for(model="swa", full_tokens=ours[0], window_tokens=ours[1], window=64)
    full, ratio = int(flags["--max-total-tokens"]), float(flags["--swa-full-tokens-ratio"])
    assert (full, int(full * ratio) // 16 * 16) == theirs


@pytest.mark.parametrize(
    ("policy", "slots", "theirs", "strategy"),
    [("lazy", 6, "12", "extra_buffer_lazy"), ("eager", 9, "15", "extra_buffer"), ("eager", 40, "40", "extra_buffer")],
)
def test_sglang_gets_enough_state_slots_to_run_as_many_requests(policy, slots, theirs, strategy):
    flags = flags_for(model="mamba", policy=policy, state_slots=slots)
    assert (flags["--max-mamba-cache-size"], flags["--mamba-radix-cache-strategy"]) == (theirs, strategy)


@pytest.mark.parametrize(
    ("shape", "page", "ours", "theirs"),
    [
        ("1x100x10", 16, 112, 144),  # the prompt's 112, the output, a page and a token are 139
        ("1x96x15", 16, 112, 128),
        ("1x96x16", 16, 112, 144),
        ("1x100x1", 1, 101, 106),  # the prompt's own margin
    ],
)
def test_sglang_gets_room_to_serve_the_longest_request_uncut(shape, page, ours, theirs):
    assert flags_for(shape, page_size=page, full_tokens=ours)["--max-total-tokens"] == str(theirs)


def test_sglang_gets_a_row_and_state_slots_for_each_idle_session():
    # Each turn is over in one step, so only one of the five ever runs.
    flags = flags_for("5x8x0", model="mamba", turns=2, chunk_tokens=4, state_slots=10)
    assert (flags["--max-running-requests"], flags["--max-mamba-cache-size"]) == ("5", "20")


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize(("page", "interval"), [(16, None), (256, None), (192, "768"), (512, "512")])
def test_sglang_gets_checkpoints_that_are_whole_pages_apart(page, interval, unified):
    assert flags_for(model="mamba", page_size=page, unified=unified).get("--mamba-track-interval") == interval
