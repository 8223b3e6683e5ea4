"""From a log's options to the replay."""

import json

import pytest

from fusedpool.cli._traffic import TimeUnit, load_traffic


def shared_start(path, prompt, ids, shared, requests):
    """Prompts, 2 s apart, that share just their first blocks."""
    rows = [
        {
            "timestamp": 2000 * row,
            "input_length": prompt,
            "output_length": 2,
            "hash_ids": [n if n < shared else (row + 1) * ids + n for n in range(ids)],
        }
        for row in range(requests)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.mark.filterwarnings("ignore:.*--block-tokens is 8")
def test_the_options_override_what_the_log_shows(tmp_path):
    trace = load_traffic(shared_start(tmp_path / "log", 520, 33, 1, 3), None, 2, TimeUnit.s, 8)
    assert (trace.arrivals.tolist(), trace.block_tokens) == ([0, 2000], 8)
