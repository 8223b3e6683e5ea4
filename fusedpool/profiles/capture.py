"""Runs a command under a profiler, with ranges switched on. Nothing here goes through a shell."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from enum import Enum
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch

from fusedpool.profiles.parts import clear_markers, collect
from fusedpool.profiles.ranges import SWITCH
from fusedpool.profiles.recorder import FOLDER_VARIABLE
from fusedpool.profiles.sinks import rocm_root
from fusedpool.profiles.timeline import ProfileError


class Tool(str, Enum):
    nsys = "nsys"
    ncu = "ncu"
    rocprofv3 = "rocprofv3"
    torch = "torch"

    __str__ = str.__str__


class Capture(NamedTuple):
    status: int
    folder: Path
    num_lost_parts: int  # of the torch tool's, in processes that ended before they wrote them


NCU_LAUNCHES = 1000  # ncu replays each launch many times, so a server would never get through its traffic.
_INSTALL = {
    Tool.nsys: "install Nsight Systems from https://developer.nvidia.com/nsight-systems",
    Tool.ncu: "install Nsight Compute, with the CUDA toolkit or `conda install -c conda-forge nsight-compute`",
    Tool.rocprofv3: "install ROCm 6.2 or newer with its rocprofiler-sdk package (`apt install rocprofiler-sdk`)",
}
_STANDARD_ERROR = 2


def default_tool() -> Tool:
    """The GPU maker's timeline tool where there is a GPU and the tool is installed, and otherwise torch."""
    tool = Tool.rocprofv3 if torch.version.hip else Tool.nsys
    return tool if torch.cuda.is_available() and _find(tool) else Tool.torch


def capture(tool: Tool, command: Sequence[str], folder: Path | None, *, quiet: bool) -> Capture:
    """Run the command to its end. `quiet` sends its output to standard error."""
    program = shutil.which(command[0])
    if program is None:
        raise ProfileError(f"cannot run {command[0]!r}: there is no such program, or it is not executable")
    folder = folder or _unused_name()
    arguments = [*_wrapper(tool, folder.absolute()), str(Path(program).absolute()), *command[1:]]
    _make_empty(folder)
    environment = {**os.environ, SWITCH: "1"}
    environment.pop(FOLDER_VARIABLE, None)
    if tool is Tool.torch:
        environment[FOLDER_VARIABLE] = str(folder.absolute())
        environment.setdefault("KINETO_LOG_LEVEL", "6")  # or each start and stop is announced
    try:
        child = subprocess.Popen(arguments, env=environment, stdout=_STANDARD_ERROR if quiet else None)
    except OSError as error:
        raise ProfileError(f"cannot run {arguments[0]}: {error.strerror}") from None
    status = _wait(child)
    collect(folder)  # A wrapper script can end before the workers that it started.
    return Capture(status, folder, clear_markers(folder))


def _wrapper(tool: Tool, folder: Path) -> list[str]:
    """What goes before the command."""
    if tool is Tool.torch:
        return []
    program = _find(tool)
    if program is None:
        raise ProfileError(f"{tool} is not on PATH; {_INSTALL[tool]}, or use --tool torch")
    if "%" in str(folder):
        raise ProfileError(f"{tool} would take the % in {folder} for a pattern; choose another --output")
    if tool is Tool.nsys:
        return [
            *(program, "profile", "--trace=cuda,nvtx", "--cuda-graph-trace=node"),
            *("--sample=none", "--cpuctxsw=none"),  # These need privileges that containers lack.
            *("--export=sqlite", f"--output={folder / 'nsys'}"),
        ]
    if tool is Tool.ncu:
        return [
            *(program, "--target-processes=all", "--nvtx", "--kernel-name=regex:^fusedpool_"),
            *(f"--launch-count={NCU_LAUNCHES}", f"--export={folder / 'ncu'}"),
        ]
    return [
        *(program, "--kernel-trace", "--hip-trace", "--memory-copy-trace", "--marker-trace"),
        *("--output-format", "csv", "--output-directory", str(folder), "--"),
    ]


def _find(tool: Tool) -> str | None:
    """The tool's program: on PATH, or in its toolkit's folder, which is often not on PATH."""
    root = rocm_root() if tool is Tool.rocprofv3 else Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    return shutil.which(tool.value) or shutil.which(root / "bin" / tool.value)


def _unused_name() -> Path:
    stem = time.strftime("fusedpool-profile-%Y%m%d-%H%M%S")
    return next(path for n in count(1) if not (path := Path(stem if n == 1 else f"{stem}-{n}")).exists())


def _make_empty(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ProfileError(f"{folder} is not empty, and its files would be counted too; choose another --output")
    except OSError as error:
        raise ProfileError(f"cannot use {folder} as a folder: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise ProfileError(f"cannot write to {folder}; choose another --output")


def _wait(child: subprocess.Popen[bytes]) -> int:
    """Outlive the child, since Ctrl-C is how a server's capture ends, and the tool writes its files after that."""
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),  # The terminal sends the child its own.
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda number, _: child.send_signal(number)),
    }
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
