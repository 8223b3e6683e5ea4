import gzip
import io
import json
import lzma
import math
import re
import sys
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedpool.replay.trace import ReplayError, burst
from fusedpool.replay.traces import lines, reader, records
from fusedpool.replay.traces.reader import read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
ROWS = ["2024-03-01 09:00:00.0000000,1200,30\n", "2024-03-01 09:00:01.5000000,7,0\n", "2024-03-01 09:01:00,64,9\n"]
CLEAN = HEADER + "".join(ROWS)
REQUESTS = [(0.0, 1200, 30), (1.5, 7, 0), (60.0, 64, 9)]


def table(header, row, time=lambda seconds: seconds):
    return header + "\n" + "".join(row.format(t=time(t), i=i, o=o) + "\n" for t, i, o in REQUESTS)


def epoch(per_second):
    return table(HEADER, "{t},{i},{o}", lambda t: int((1_709_283_600 + t) * 2) * per_second // 2)


JSONL = table("", '{{"timestamp": {t}, "input_length": {i}, "output_length": {o}, "hash_ids": []}}', lambda t: t * 1e3)
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "lower case": CLEAN.lower(),
    "title rows": "Trafic d'été,,\nsep=,\n\n".encode("cp1252") + CLEAN.encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "unsorted": HEADER + "".join(reversed(ROWS)),
    "joined files": HEADER + ROWS[0] + "\ufeff" + HEADER + "".join(ROWS[1:]),
    "iso with zones": CLEAN.replace(" 09:01:00", "T10:01:00+01:00").replace(" 09:00:01.5000000", "T09:00:01.5Z"),
    "spaced zones": CLEAN.replace(" 09:01:00", " 10:01:00 +0100").replace("01.5000000", "01.5 UTC"),
    "named months": CLEAN.replace("2024-03-01 09:01:00", '"Fri, 1 Mar 2024 10:01:00 +0100"').replace(
        "2024-03-01 09:00:01.5000000", "March 1 2024 9:00:01.5 AM"
    ),
    "slashed dates": CLEAN.replace("2024-03-01 09", "2024/3/1 9"),
    "dotted dates": CLEAN.replace("2024-03-01 09:01", "01.03.2024 09:01"),
    "a day past 12 first": CLEAN.replace("2024-03-01", "14/03/2024"),
    "a day past 12 second": CLEAN.replace("2024-03-01", "3/14/2024"),
    "fenced": f"```csv\n{CLEAN}```\n",
    "fenced jsonl": f"```json\n{JSONL}```\n",
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "european": CLEAN.replace(",", ";").replace("1200", "1.200").replace(";64", ";64,0"),
    "floats": CLEAN.replace("1200", "1200.0"),
    "epoch s": table(HEADER, "{t},{i},{o}", lambda t: 1_709_283_600 + t),
    "epoch ms": epoch(10**3),
    "epoch us": epoch(10**6),
    "epoch ns": epoch(10**9),
    "burstgpt": table(
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type", "{t},GPT-4,{i},{o},1,API"
    ),
    "extra and reordered": table("note,Response tokens,timestamp,Request tokens", '"a,\nb",{o},{t},{i}'),
    "vidur": table("arrived_at,num_prefill_tokens,num_decode_tokens", "{t},{i},{o}"),
    "splitwise": table("request_id,arrival_timestamp,batch_size,prompt_size,token_size", "7,{t},1,{i},{o}"),
    "llmservingsim": table(
        "", '{{"input_toks": {i}, "output_toks": {o}, "arrival_time_ns": {t}}}', lambda t: int((t + 2) * 1e9)
    ),
    "indented json": table("", '{{\n  "arrival_time_s": {t},\n  "prompt_len": {i},\n  "output_len": {o}\n}}'),
    "gzip": gzip.compress(CLEAN.encode("utf-8-sig")),
    "xz": lzma.compress(CLEAN.encode()),
    "utf-16, big-endian, gzip": gzip.compress(f"\ufeff{CLEAN}".encode("utf-16-be")),
    "jsonl": JSONL,
    "jsonl upper case, gzip": gzip.compress(JSONL.upper().replace("\n", "\r\n\r\n").encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **keywords):
        path = tmp_path / "trace.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return requests(read_trace(str(path), **keywords))

    return read


def requests(trace):
    return list(zip(trace.arrivals.tolist(), trace.prompts.tolist(), trace.outputs.tolist(), strict=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_trace_reads_the_same_however_it_was_saved(read, form):
    assert read(SAVED_AS[form]) == REQUESTS


@pytest.mark.parametrize("form", ["clean", "gzip"])
def test_a_dash_reads_standard_input(monkeypatch, form):
    content = SAVED_AS[form]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content if form == "gzip" else content.encode())))
    assert requests(read_trace("-")) == REQUESTS


def test_a_file_is_read_by_its_content_and_not_by_its_suffix(tmp_path):
    (tmp_path / "unpacked.csv.gz").write_text(CLEAN)
    assert requests(read_trace(str(tmp_path / "unpacked.csv.gz"))) == REQUESTS


def test_lines_are_whole_and_counted_rightly_wherever_a_read_ends(read, monkeypatch):
    monkeypatch.setattr(lines, "_CHUNK_BYTES", 1)
    assert read(SAVED_AS["crlf"].encode("utf-16")) == REQUESTS
    with pytest.raises(ReplayError, match="line 5: ContextTokens 'x'"):
        read(SAVED_AS["crlf"] + "2024-03-01,x,1")


def test_a_spreadsheets_total_is_not_a_request(read):
    content = table("id,arrival_s,input_len,output_len", "7,{t},{i},{o}") + "Total,61.5,1271,39\n"
    with pytest.warns(UserWarning, match="left out the row that starts with 'Total'"):
        assert read(content) == REQUESTS


@pytest.mark.filterwarnings("error")
def test_points_that_could_all_group_thousands_are_warned_of(read):
    content = "arrival_ms;input_len;output_len\n0;1;1\n1.500;1;1\n"
    with pytest.warns(UserWarning, match="points in arrival_ms as decimal marks"):
        read(content)
    assert read(content + "2.25;1;1")[1][0] == 0.0015


def test_limit_keeps_the_first_to_arrive_and_of_ties_the_first_in_the_file(read):
    rows = ["2024-03-02,1,1\n", "2024-03-01,9,9\n", "2024-03-01,5,5\n"]
    assert read(HEADER + "".join(rows), limit=1) == [(0, 9, 9)]


def test_the_order_of_tied_rows_does_not_change_the_trace(read):
    rows = ["2024-03-01,9,9\n", "2024-03-01,5,5\n"]
    assert read(HEADER + rows[0] + rows[1]) == read(HEADER + rows[1] + rows[0])


@pytest.mark.parametrize(
    "header", [HEADER, "arrival_time,input_length,output_length\n", "timestamp,input_length,output_tokens\n"]
)
def test_a_time_unit_that_the_format_does_not_give_is_warned_of_and_can_be_set(read, header):
    content = header + "0,1,1\n500,1,1\n"
    with pytest.warns(UserWarning, match="--time-unit"):
        assert read(content)[1][0] == 500
    assert read(content, time_unit="ms")[1][0] == 0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\n2024-03-01,abc,1\n", r"trace\.txt, line 6: ContextTokens 'abc' is not a whole number"),
        (CLEAN + "2024-03-01,5,-1\n", "line 5: GeneratedTokens '-1'"),
        (CLEAN + "2024-03-01,1.500,1\n", "line 5: ContextTokens '1.500' is not a whole"),
        (CLEAN + "2024-03-01,,1\n", "line 5: ContextTokens is empty"),
        (CLEAN + "2024-03-01,1e999,1\n", "line 5: .* over the limit of 16,777,216 tokens"),
        (CLEAN + "2024-03-01,5\n", "line 5: the row has 2 cells"),
        (CLEAN + "2024-03-01,1,200,5\n", "line 5: the row has 4 cells"),
        (CLEAN + '2024-03-01,5,"1\n', "line 5: unexpected end"),
        (CLEAN + "01/02/2024,5,1\n", "line 5: TIMESTAMP '01/02/2024' could start with the day or with the month"),
        (CLEAN + "1 Mar 2024 09:00 IST,5,1\n", "line 5: TIMESTAMP '1 Mar 2024 09:00 IST' is neither"),
        (CLEAN + "1 Mon 2024,5,1\n", "line 5: TIMESTAMP '1 Mon 2024' is neither"),
        ("timestamp;input_len;output_len;max_tokens\n0;1;1;2.000", "line 2: the output limit '2.000' could have a"),
        (CLEAN + "nan,5,1\n", "line 5: TIMESTAMP 'nan'"),
        (CLEAN + "17,5,1\n", "line 5: TIMESTAMP mixes dates and plain numbers"),
        (CLEAN.replace(",", ";") + "2024-03-01;4.000;1\n", "line 5: .* or a thousands separator"),
        (CLEAN.replace("GeneratedTokens", "out"), r"no header with the output length \(GeneratedTokens or"),
        (CLEAN.replace("TIMESTAMP", "TIMESTAMP,input_length"), "line 1: both 'input_length' and 'ContextTokens'"),
        (JSONL + '{"timestamp": 1, "input_length": 5}', "line 5: missing the output length"),
        (JSONL + '{"timestamp": 1, "input_length": true, "output_length": 1}', "line 5: input_length 'True'"),
        (JSONL.replace("[]", "7"), "line 2: hash_ids is not a list of numbers or strings"),
        (JSONL.replace("[]", "[[1]]"), "line 2: hash_ids is not a list"),
        (JSONL + '{"timestamp": 1, "inp', "line 5: expected one JSON object"),
        ('{"arrival_time_ns": 1, "sub_requests": []}', "line 1: sub_requests have no arrival times"),
        (JSONL + SAVED_AS["llmservingsim"], "line 6: arrival_time_ns is not in the unit of timestamp above"),
        (JSONL + "[" * 100_000, "line 5: expected one JSON object"),
        (json.dumps([{"timestamp": 1}], indent=1), "line 1: this is a JSON array"),
        (gzip.compress(CLEAN.encode())[:-12], "data is damaged or cut short"),
        (b"PK\x03\x04\x14\x00", "not a text file"),
        (HEADER, "holds no requests"),
        ("", "holds no requests"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(ReplayError, match=message):
        read(content)


def test_an_endless_line_is_refused_after_reading_little_of_it(monkeypatch):
    endless = io.BytesIO(b"9" * (8 * lines.MAX_LINE_CHARS))
    endless.close = lambda: None
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(endless))
    with pytest.raises(ReplayError, match="standard input, line 1: the line is over the limit"):
        read_trace("-")
    assert endless.tell() < 2 * lines.MAX_LINE_CHARS


@pytest.mark.parametrize("start", ['{"a": "', "{\n"])
def test_an_endless_json_object_is_refused_at_its_own_limit(read, monkeypatch, start):
    for module in (lines, records):
        monkeypatch.setattr(module, "MAX_JSON_CHARS", 2 << 20)
    with pytest.raises(ReplayError, match="over the limit of 2,097,152 characters"):
        read(start + ("9" * 1023 + start[-1]) * 4096)


def test_a_json_line_may_hold_a_long_prompt(read):
    assert read(JSONL.replace('"hash_ids"', f'"text": "{"word " * 300_000}", "hash_ids"')) == REQUESTS


def test_a_closed_standard_input_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    with pytest.raises(ReplayError, match="cannot read standard input: it is closed"):
        read_trace("-")


def test_reading_stops_at_the_limit_on_requests(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_REQUESTS", 2)
    with pytest.raises(ReplayError, match="line 4: the trace is over the limit of 2 requests"):
        read(CLEAN)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.sampled_from(list(SAVED_AS.values())), st.integers(0, 300), st.integers(0, 6), st.binary(max_size=6))
def test_a_damaged_file_gives_a_valid_trace_or_a_one_line_error(tmp_path_factory, content, at, cut, junk):
    data = content.encode() if isinstance(content, str) else content
    at %= len(data)
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(data[:at] + junk + data[at + cut :])
    try:
        found = requests(read_trace(str(path)))
    except ReplayError as error:
        assert str(path) in str(error) and "\n" not in str(error)
    else:
        assert found == sorted(found) and min(map(min, found)) == 0


HOSTILE = [
    *[
        ",",
        ";",
        "\t",
        '"',
        "\n",
        "\r",
        "{",
        "}",
        "[",
        "]",
        ":",
        "-",
        ".",
        "e",
        "#",
        "\ufeff",
        "\\ud800",
        "\u0663",
        "\xb2",
    ],
    *["null", "true", "NaN", "-Infinity", "1e999", "1e-999", "9" * 5000, "0001-01-01T00:00+23:59", "9999-12-31 24:00"],
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_a_fuzzed_file_gives_a_valid_trace_or_a_one_line_error(tmp_path, seed):
    random, path, outcomes = Random(seed), tmp_path / "fuzzed", set()
    texts = [re.split(r"([,;\t\n{}\[\]]|: )", text) for text in SAVED_AS.values() if isinstance(text, str)]
    for _ in range(600):
        words = list(random.choice(texts))
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(words))
            words[at : at + random.randint(0, 2)] = [random.choice(random.choice([HOSTILE, *texts[:1], words]))]
        data = "".join(words).encode(random.choice(["utf-8", "utf-8", "utf-16"]))
        path.write_bytes(random.choice([bytes, bytes, gzip.compress])(data))
        try:
            found = requests(read_trace(str(path)))
        except ReplayError as error:
            assert str(error).startswith(str(path)) and "\n" not in str(error) and len(str(error)) < 500, data
            outcomes.add("refused")
        else:
            assert found == sorted(found) and min(map(min, found)) == 0 and math.isfinite(found[-1][0]), data
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_a_prefix_id_covers_whole_blocks_and_all_that_comes_before(tmp_path):
    rows = [(2000, 1024, [9, 2]), (0, 1100, [1, 2, 3]), (1000, 1024, ["1", 2]), (3000, 2000, None)]
    lines = [json.dumps({"timestamp": t, "input_length": n, "output_length": 1, "Hash_IDs": h}) for t, n, h in rows]
    (tmp_path / "trace").write_text("\n".join(lines))
    first, same, other, unnamed = (ids.tolist() for ids in read_trace(str(tmp_path / "trace")).prefixes)
    assert (len(first), same, unnamed) == (2, first, [])
    assert len({*first, *other}) == 4


def test_a_burst_is_equal_requests_at_time_zero():
    assert requests(burst("3X40x5", limit=2)) == [(0, 40, 5)] * 2


@pytest.mark.parametrize("shape", ["3x4", "0x4x4", "3x0x4", "3x4x-1", "99999999999x4x4", "1x4x99999999999"])
def test_a_wrong_or_huge_burst_is_refused(shape):
    with pytest.raises(ReplayError, match="--burst takes"):
        burst(shape)
