"""What a trace does not state: its time unit, the size of its blocks, and what its requests asked for."""

import json
from random import Random

import pytest

from fusedpool.replay.traces.reader import read_trace

pytestmark = pytest.mark.filterwarnings("error")

BAILIAN = {"chat_id": 7, "parent_chat_id": -1}


@pytest.fixture
def read(tmp_path):
    def read(rows, **keywords):
        text = rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows))
        (tmp_path / "trace").write_text(text, encoding="utf-8")
        return read_trace(str(tmp_path / "trace"), **keywords)

    return read


def timed(*times, **fields):
    return [{"timestamp": time, "input_length": 9, "output_length": 3, **fields} for time in times]


def hashed(prompts, count):
    """Requests a second apart, whose prompts share just their first block."""
    return [
        timed(1000 * row, input_length=prompt, hash_ids=[0, *(f"{row}.{n}" for n in range(1, count(prompt)))])[0]
        for row, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize(
    ("name", "seconds"),
    [
        ("arrival_time_ns", 2),
        ("timestamp_us", 2e3),
        ("Timestamp (\N{MICRO SIGN}s)", 2e3),
        ("timestampMs", 2e6),
        ("ARRIVAL TIME [MS]", 2e6),
        ("arrived_at_seconds", 2e9),
        ("arrival_s", 2e9),
    ],
)
def test_a_unit_in_the_name_of_the_column_counts_before_the_size_of_the_times(read, name, seconds):
    trace = read(f"{name},input_length,output_length\n1000000000,1,1\n3000000000,1,1\n")
    assert trace.arrivals[1] == seconds


@pytest.mark.parametrize(
    ("rows", "seconds"),
    [
        (timed(0, 2000, 4000), 4),
        (timed(0, 5.125, 97.375, **BAILIAN), 97.375),
        (timed(1_770_000_000_000, 1_770_000_004_000, **BAILIAN), 4),
        (timed(5, 5), 0),
    ],
)
def test_a_unit_that_the_trace_shows_needs_no_warning(read, rows, seconds):
    assert read(rows).arrivals[-1] == seconds


@pytest.mark.parametrize(
    ("rows", "unit", "seconds"),
    [
        (timed(0, 5.125, 10.25), "seconds", 10.25),
        (timed(0, 5, 10), "milliseconds", 0.01),
        (timed(0, 2000.5, 4000), "milliseconds", 4),
        (timed(0, 2000, 4000, **BAILIAN), "seconds", 4000),
        ("timestamp,prompt_len,output_len\n1000000000,1,1\n31000000000,1,1\n", "seconds", 3e10),
    ],
)
def test_a_unit_in_doubt_is_named_with_the_option_that_sets_it(read, rows, unit, seconds):
    with pytest.warns(UserWarning, match=f"reading timestamps as {unit}, .* --time-unit"):
        assert read(rows).arrivals[-1] == seconds
    assert read(rows, time_unit="ns").arrivals[-1] <= 30


def test_the_day_numbers_of_a_spreadsheet_are_pointed_out(read):
    with pytest.warns(UserWarning) as caught:
        read("timestamp,prompt_len,output_len\n45352.375,1,1\n45352.5,1,1\n")
    assert "spreadsheet's day numbers" in str(caught[-1].message)


def test_a_second_column_that_could_be_the_arrival_is_named(read):
    with pytest.warns(UserWarning, match="from timestamp, not from request_received_ts"):
        assert read(timed(0, 2000, request_received_ts=1)).arrivals[-1] == 2


@pytest.mark.parametrize("size", [1, 16, 48, 64, 512, 528, 2048])
@pytest.mark.parametrize("partial", [True, False])
def test_the_block_size_is_the_one_that_gives_each_prompt_its_count_of_ids(read, size, partial):
    prompts = Random(size).choices(range(size, 40 * size), k=200)
    trace = read(hashed(prompts, lambda prompt: -(-prompt // size) if partial else prompt // size))
    assert trace.block_tokens == size
    assert [len(ids) for ids in trace.prefixes] == [prompt // size for prompt in prompts]


@pytest.mark.parametrize(("prompt", "count", "size"), [(520, 33, 16), (1040, 17, 64), (1024, 2, 512), (600, 2, 512)])
def test_of_the_sizes_that_equal_prompts_allow_the_power_of_two_is_meant(read, prompt, count, size):
    assert read(hashed([prompt] * 3, lambda _: count)).block_tokens == size


@pytest.mark.parametrize(
    ("prompts", "count", "size"),
    [
        (range(1000, 3000, 100), lambda prompt: 3 if prompt == 2000 else -(-prompt // 64), 64),
        ([2000, 9000, 30000], lambda _: 2, 512),
        ([1000, 2000, 3000], lambda _: 20, 64),
        ([2000, 9000], lambda _: 1, 512),
        ([480, 480], lambda _: 10, 48),
    ],
    ids=["one odd row", "only the start", "only the start, in small blocks", "one id each", "several sizes"],
)
def test_a_block_size_in_doubt_is_named_with_the_option_that_sets_it(read, prompts, count, size):
    rows = hashed(prompts, count)
    with pytest.warns(UserWarning, match=f"taking {size} tokens; .* --block-tokens"):
        assert read(rows).block_tokens == size
    assert read(rows, block_tokens=8).block_tokens == 8


def test_a_given_block_size_that_the_trace_contradicts_is_used_and_warned_of(read):
    with pytest.warns(UserWarning, match="--block-tokens is 512, but .* every 16 tokens"):
        trace = read(hashed([520], lambda _: 33), block_tokens=512)
    assert (trace.block_tokens, len(trace.prefixes[0])) == (512, 1)


def test_hash_ids_read_the_same_from_csv(read):
    expected = read(timed(0, input_length=40, hash_ids=[4, 5, 6])).prefixes[0].tolist()
    trace = read('timestamp,input_length,output_length,hash_ids\n0,40,3,"[4, 5, 6]"\n')
    assert trace.prefixes[0].tolist() == expected and len(expected) == 2


@pytest.mark.parametrize("name", ["max_new_tokens", "max_tokens", "Max Completion Tokens"])
def test_caps_follow_their_requests_and_are_0_where_none_is_given(read, name):
    rows = [*timed(4000, **{name: 380}), *timed(0, **{name: None}), *timed(2000, **{name: 7})]
    assert read(rows).caps.tolist() == [0, 7, 380]
    assert read(f"timestamp,input_length,output_length,{name}\n2000,9,3,380\n0,9,3\n").caps.tolist() == [0, 380]
    assert read(timed(0)).caps is None


@pytest.mark.parametrize("cap", [-1, 0, 2, 1 << 30, "many"])
def test_a_cap_that_cannot_have_held_the_output_is_dropped_with_a_warning(read, cap):
    with pytest.warns(UserWarning, match="output of 1 request; .* --max-new-tokens"):
        assert read([*timed(0, max_tokens=cap), *timed(2000, max_tokens=5)]).caps.tolist() == [0, 5]
