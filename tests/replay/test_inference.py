"""What a trace does not state: its time unit, the size of its blocks, and what its requests asked for."""

import json
from random import Random

import pytest

from fusedpool.replay.trace import NO_LIMIT, ReplayError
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


@pytest.mark.parametrize(
    "header",
    [
        "timestamp,prompt_len,output_len",
        "TIMESTAMP,ContextTokens,GeneratedTokens",
        "timestamp,input_length,output_length",
    ],
)
def test_the_day_numbers_of_a_spreadsheet_are_read_as_dates(read, header):
    text = f"{header}\n45352.3750347222,1,1\n45352.3750925926,1,1\n45353.5,1,1\n"
    with pytest.warns(UserWarning, match="as a spreadsheet's day numbers, .* --time-unit"):
        assert read(text).arrivals.tolist() == [0, 5, 97_197]
    assert read(text, time_unit="s").arrivals[-1] < 2


def test_over_a_month_of_day_numbers_could_be_seconds_and_must_be_named(read):
    text = "timestamp,prompt_len,output_len\n45352.25,1,1\n45452.25,1,1\n"
    with pytest.raises(ReplayError, match=r"45352\.25 .* --time-unit d .* --time-unit s"):
        read(text)
    assert read(text, time_unit="d").arrivals[-1] == 100 * 86_400
    assert read(text, time_unit="s").arrivals[-1] == 100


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
def test_where_a_log_records_limits_a_request_without_one_has_no_limit(read, name):
    rows = [*timed(4000, **{name: 380}), *timed(0, **{name: None}), *timed(2000, **{name: 7}), *timed(6000)]
    assert read(rows).caps.tolist() == [NO_LIMIT, 7, 380, NO_LIMIT]
    table = f"timestamp,input_length,output_length,{name}\n2000,9,3,380\n0,9,3\n"
    assert read(table).caps.tolist() == [NO_LIMIT, 380]
    assert read(timed(0)).caps is None


@pytest.mark.parametrize(
    "cap", [-1, -1.0, "\N{MINUS SIGN}1", "(1)", "1-", 0, 1 << 30, None, "", "None", "N/A", float("inf")]
)
def test_each_way_to_ask_for_no_limit_is_read_as_none(read, cap):
    assert read(timed(0, max_tokens=cap)).caps.tolist() == [NO_LIMIT]


def test_a_cap_that_cannot_have_held_the_output_is_the_worst_case_with_a_warning(read):
    with pytest.warns(UserWarning, match="output of 1 request is over its limit, .* --max-new-tokens"):
        assert read([*timed(0, max_tokens=2), *timed(2000, max_tokens=5)]).caps.tolist() == [NO_LIMIT, 5]


def turn(session, prompt, output, ids=None, **when):
    return {"session_id": session, "input_length": prompt, "output_length": output, "hash_ids": ids, **when}


def shared_tokens(trace, one, other):
    return len(set(trace.prefixes[one].tolist()) & set(trace.prefixes[other].tolist())) * trace.block_tokens


TURNS = [
    turn("x", 1500, 70, [1, 2, 3], timestamp=0),
    turn("x", 600, 30, [4, 5], timestamp=8000),
    turn("x", 200, 20, [6], timestamp=19000),
    turn("y", 1100, 50, [1, 7, 8], timestamp=3000),
    turn("y", 2000, 10, [9, 10, 11, 12], timestamp=12000),
]


@pytest.mark.parametrize("rows", [TURNS, TURNS[::-1]], ids=["in order", "reversed"])
def test_an_aiperf_turn_is_sent_after_the_earlier_turns_and_their_answers(read, rows):
    trace = read(rows)
    assert (trace.prompts.tolist(), trace.follows.tolist()) == ([1500, 1100, 2170, 3150, 2400], [-1, -1, 0, 1, 2])
    assert [shared_tokens(trace, *pair) for pair in [(0, 2), (2, 4), (1, 3), (3, 4)]] == [1570, 2200, 1150, 512]


def test_a_turn_with_a_delay_follows_the_answer_before_it(read):
    rows = [TURNS[0], turn("x", 600, 30, [4, 5], delay=2500.0), turn("x", 200, 20, [6]), TURNS[3]]
    table = "session_id,timestamp,delay,input_length,output_length,hash_ids\n" + "".join(
        f"{row['session_id']},{row.get('timestamp', '')},{row.get('delay', '')},{row['input_length']},"
        f"{row['output_length']},{' '.join(map(str, row['hash_ids']))}\n"
        for row in rows
    )
    for trace in (read(rows), read(table)):
        assert (trace.prompts.tolist(), trace.follows.tolist()) == ([1500, 2170, 2400, 1100], [-1, 0, 1, -1])
        assert trace.delays.tolist() == [0, 2.5, 0, 0]


def test_turns_whose_hash_ids_repeat_the_history_are_whole_prompts(read):
    rows = [turn("x", 1100, 70, [1, 2, 3], timestamp=0), turn("x", 1700, 30, [1, 2, 4, 5], timestamp=8000)]
    assert read(rows).prompts.tolist() == [1100, 1700]
    assert read(rows, turn_prompts="new").prompts.tolist() == [1100, 2870]


@pytest.mark.parametrize(("second", "taken", "other"), [(200, 570, "whole"), (400, 400, "new")])
def test_without_hash_ids_what_a_turn_holds_is_a_guess_that_names_its_option(read, second, taken, other):
    rows = [turn("x", 300, 70, timestamp=0), turn("x", second, 30, timestamp=8000)]
    with pytest.warns(UserWarning, match=f"pass --turn-prompts {other}"):
        assert read(rows).prompts.tolist() == [300, taken]
    assert read(rows, turn_prompts=other).prompts[1] != taken


def test_sessions_in_columns_that_a_server_counted_are_whole_prompts(read):
    table = "timestamp_s,Session ID,prompt_tokens,completion_tokens\n0,x,300,70\n8,x,200,30\n"
    assert read(table).prompts.tolist() == [300, 200]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([turn("x", 300, 70, delay=5)], "line 1: the first turn of session 'x' has no timestamp, and a delay"),
        ([TURNS[0], turn("x", 300, 70, delay=-5)], "line 2: delay '-5' is not a number of milliseconds"),
        ([TURNS[0], turn("x", 1 << 24, 70, delay=5)], "a session's turns add up to a prompt over the limit"),
    ],
)
def test_a_session_that_cannot_be_replayed_is_refused(read, rows, message):
    with pytest.raises(ReplayError, match=message):
        read(rows)


def test_a_cache_hit_is_matched_to_its_conversation_or_to_the_same_hit(read):
    # Two conversations on one system prompt of 320 tokens, a stranger, and a hit from before the log began.
    rows = [(900, 100, 0), (500, 40, 320), (400, 9, 0), (1200, 9, 992), (700, 9, 528), (800, 9, 320), (5000, 9, 4000)]
    table = "timestamp_s,prompt_tokens,completion_tokens,cached_tokens\n" + "".join(
        f"{second},{prompt},{output},{cached}\n" for second, (prompt, output, cached) in enumerate(rows)
    )
    with pytest.warns(UserWarning, match="cached_tokens .* --no-prefix-cache"):
        trace = read(table)
    longest = [max((shared_tokens(trace, one, other) for other in range(one)), default=0) for one in range(7)]
    assert longest == [0, 320, 0, 992, 528, 320, 0]
    assert [shared_tokens(trace, *pair) for pair in [(0, 3), (1, 4), (3, 4), (1, 5)]] == [992, 528, 320, 320]


@pytest.mark.filterwarnings("error")
def test_cache_hits_that_are_under_a_hundredth_of_the_prompts_are_matched_without_a_warning(read):
    trace = read("timestamp_s,prompt_tokens,completion_tokens,cached_tokens\n0,5000,9,0\n1,5000,9,64\n2,5000,9,1\n")
    assert shared_tokens(trace, 0, 1) == 64
