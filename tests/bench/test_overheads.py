import json

from fusedpool.cli import main
from fusedpool.kernels.ops import OPERATIONS


def test_overheads_cover_every_kernel(capsys):
    assert main(["bench", "--overheads", "--quick", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert {row["operation"] for row in result["floors"]} == set(OPERATIONS)
    assert {"decode", "step", "release_states"} <= {row["operation"] for row in result["gpu_path"]}


def test_overheads_say_that_the_gpu_path_is_stubbed_and_take_no_device(capsys):
    assert main(["bench", "--overheads", "--quick"]) == 0
    assert "launch and copy stubbed out" in capsys.readouterr().out
    assert main(["bench", "--overheads", "--device", "cuda"]) == 2
