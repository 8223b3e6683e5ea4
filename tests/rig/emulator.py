"""Runs the C++ kernels as a GPU would, with many blocks of many lanes. `lanes/` has the C++ side.

`fibers` runs in this process. `asan` is the same under AddressSanitizer, and `tsan` has a real thread for each lane
under ThreadSanitizer; those two run in a process of their own.
"""

import atexit
import ctypes
import fcntl
import hashlib
import os
import struct
import subprocess
import sys
import tempfile
import traceback
from functools import cache
from pathlib import Path

import torch

from fusedpool.kernels.ops import OPERATIONS, cpp_entries
from fusedpool.runtime._native import pack_words
from fusedpool.runtime.cupy_compiler import CSRC
from fusedpool.runtime.device import Device
from tests.rig import tools

LANES = Path(__file__).parent / "lanes"
FLAGS = {
    "fibers": ("-shared", "-fPIC", "-fvisibility=hidden"),
    "asan": ("-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    "tsan": ("-g1", "-fsanitize=thread", "-pthread"),
}
SANITIZERS = ("tsan", "asan")
WARPS_PER_BLOCK = 2


def build(variant, warp, csrc=CSRC):
    if sys.platform != "linux":
        tools.missing("Linux, which the emulator needs,")
    command = [tools.program("g++"), "-std=c++17", "-O1", *FLAGS[variant], '-DFP_BLOCK_HEADER="lanes.h"']
    command += [f"-DFP_WARP={warp}", f"-DFP_THREADS={WARPS_PER_BLOCK * warp}"]
    entries = cpp_entries(OPERATIONS.values())
    sources = [path.read_bytes() for path in (*sorted(csrc.glob("*.h")), *sorted(LANES.iterdir()))]
    folder = (
        tools.CACHE
        / "lanes"
        / f"{variant}-{hashlib.sha256(repr((command, entries, sources)).encode()).hexdigest()[:16]}"
    )
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "runner").exists():
            (folder / "entries.h").write_text(entries)
            includes = [f"-I{each}" for each in (folder, csrc, LANES)]
            subprocess.run([*command, *includes, LANES / "runner.cpp", "-o", folder / "new"], check=True)
            os.replace(folder / "new", folder / "runner")
    return folder / "runner"


class Library:
    def __init__(self, binary):
        self._launch = ctypes.PyDLL(str(binary)).launch  # This keeps the GIL, since there is one set of fibers.
        self._launch.argtypes = *[ctypes.c_int64] * 3, ctypes.c_char_p, ctypes.c_int64
        self._launch.restype = ctypes.c_bool

    def launch(self, op, blocks, seed, args, device):
        words = pack_words(args)
        assert self._launch(op.code, blocks, seed, words, len(words)), f"{op.name}: some lanes never reached a barrier"


class Process:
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

    def launch(self, op, blocks, seed, args, device):
        if self._process is None:
            self._start()
        words = pack_words(args)
        regions = device.regions_reached(words, descriptor=args[0][1] if "call" in op.parameters else None)
        message = [struct.pack("4q", op.code, blocks, seed, len(words) // 8), words, struct.pack("q", len(regions))]
        for address, (size, holds_addresses) in regions.items():
            message += struct.pack("3q", address, size, holds_addresses), ctypes.string_at(address, size)
        self._process.stdin.write(b"".join(message))
        self._process.stdin.flush()
        for address, (size, _) in regions.items():
            contents = self._process.stdout.read(size)
            if len(contents) != size:
                self._process.wait()
                self._log.seek(0)
                report = self._log.read().decode()[:4000]
                self.close()
                raise AssertionError(f"{op.name} was stopped:\n{report}")
            ctypes.memmove(address, contents, size)


@cache
def runner_for(variant, warp, csrc=CSRC):
    return (Process if variant in SANITIZERS else Library)(build(variant, warp, csrc))


class TrackedDevice(Device):
    """Knows which memory a launch may touch: the pools' own, and the tensors that the call in hand keeps alive."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self._kept = []
        self._uploaded = torch.empty(0)

    def share(self, tensors):
        self._kept += tensors

    def host_words(self, count):
        self._kept.append(super().host_words(count))
        return self._kept[-1]

    def to_tensor(self, packed, *dtype):
        self._uploaded = super().to_tensor(packed, *dtype).clone()
        return self._uploaded

    def upload(self, packed):
        return self.to_tensor(packed).data_ptr()

    def regions_reached(self, words, descriptor):
        """The size of each allocation that `words` lead to, and whether it holds addresses in turn, by its address."""
        storages = [tensor.untyped_storage() for tensor in _tensors_in([self._kept, self._uploaded, _locals_of_call()])]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        regions, unread = {}, [words]
        while unread:
            packed = unread.pop()
            found = memoryview(packed[: len(packed) // 8 * 8]).cast("q")
            for address, size in sizes.items():
                if address not in regions and any(address <= word < address + size for word in found):
                    holds_addresses = address in (descriptor, self._uploaded.data_ptr())
                    regions[address] = size, holds_addresses
                    unread += [ctypes.string_at(address, size)] if holds_addresses else []
        return regions


def _locals_of_call():
    """A launch carries only addresses, so the tensors behind them are looked for in the frames that led to it."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    return [frame.f_locals for frame in frames if frame.f_globals.get("__name__", "").startswith("fusedpool.")]


def _tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
