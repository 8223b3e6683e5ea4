"""Runs the C++ kernels as a GPU would, one real thread per lane, under a sanitizer in a process of its own."""

import atexit
import ctypes
import fcntl
import hashlib
import os
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from fusedpool.pools.rings import View
from fusedpool.runtime.cupy_compiler import CSRC
from fusedpool.runtime.device import Device
from tests.rig import tools

LANES = Path(__file__).parent / "lanes"
SANITIZERS = {"tsan": "thread", "asan": "address,undefined"}
WARPS_PER_BLOCK = 2


def build(sanitizer, warp, csrc=CSRC):
    command = [
        *(tools.program("g++"), "-std=c++17", "-O1", "-g1", "-pthread", f"-fsanitize={SANITIZERS[sanitizer]}"),
        *("-fno-sanitize-recover=all", '-DFP_LANES_HEADER="lanes.h"', f"-DFP_WARP={warp}"),
        f"-DFP_THREADS={WARPS_PER_BLOCK * warp}",
    ]
    sources = b"".join(path.read_bytes() for path in sorted([*csrc.iterdir(), *LANES.iterdir()], key=lambda p: p.name))
    binary = tools.CACHE / "lanes" / hashlib.sha256(repr(command).encode() + sources).hexdigest()[:16]
    binary.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{binary}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not binary.exists():
            subprocess.run(
                [*command, f"-I{csrc}", f"-I{LANES}", LANES / "runner.cpp", "-o", f"{binary}.new"], check=True
            )
            os.replace(f"{binary}.new", binary)
    return binary


class Runner:
    def __init__(self, binary):
        self._binary = binary
        self._process = None
        atexit.register(self.close)

    def _start(self):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        # Older sanitizer runtimes cannot start under a newer kernel's address randomisation.
        self._process = subprocess.Popen(["setarch", "-R", self._binary], env=os.environ | options, **pipes)

    def close(self):
        if self._process is not None:
            self._process.communicate()
            self._log.close()
            self._process = None

    def launch(self, name, blocks, words, regions):
        """`regions` maps each address to its size, and to whether it holds addresses."""
        if self._process is None:
            self._start()
        message = [struct.pack(f"q{len(name)}s", len(name), name.encode())]
        message.append(struct.pack(f"{len(words) + 3}q", blocks, len(words), *words, len(regions)))
        for address, (size, holds_addresses) in regions.items():
            message += struct.pack("3q", address, size, holds_addresses), ctypes.string_at(address, size)
        self._process.stdin.write(b"".join(message))
        self._process.stdin.flush()
        for address, (size, holds_addresses) in regions.items():
            contents = self._process.stdout.read(size)
            if len(contents) != size:
                self._process.wait()
                self._log.seek(0)
                report = self._log.read().decode()[:4000]
                self.close()
                raise AssertionError(f"{name} was stopped:\n{report}")
            # Of memory that holds addresses, a kernel writes only the marker kernels' leading total.
            ctypes.memmove(address, contents, size if not holds_addresses else 8 * (name == "count_mismatches"))


@cache
def runner_for(sanitizer, warp):
    return Runner(build(sanitizer, warp))


class Emulated(Device):
    """A device whose launches go to a runner, together with the tensors that the call in hand was given."""

    def __init__(self, runner):
        super().__init__(torch.device("cpu"))
        self._runner = runner
        self._regions = {}

    def _note(self, value, holds_addresses=False):
        if isinstance(value, torch.Tensor) and value.untyped_storage().nbytes():
            storage = value.untyped_storage()
            self._regions.setdefault(storage.data_ptr(), (storage.nbytes(), holds_addresses))
        elif isinstance(value, View):
            self._note(value.descriptor, holds_addresses=True)
            state = value.state
            self._note(
                [state.control, state.alarms, state.mapping, state.memory, [(r.ids, r.marks) for r in state.rings]]
            )
        elif isinstance(value, Entries):
            self._note([value.slots, value.newest])
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._note(item)

    def to_tensor(self, packed):
        tensor = super().to_tensor(packed).clone()
        self._note(tensor, holds_addresses=True)
        return tensor

    def upload(self, packed):
        tensor = self.to_tensor(packed)
        return tensor.data_ptr(), tensor

    def load(self, device, operation, setting):
        return lambda blocks, words: self._runner.launch(operation, blocks, words, self._regions)

    def watch(self, launcher, operations):
        def watched(method):
            def call(*args):
                self._regions = {}
                self._note(args)
                return method(*args)

            return call

        for operation in operations:
            setattr(launcher, operation, watched(getattr(launcher, operation)))
        return launcher
