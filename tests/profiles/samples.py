"""One made-up GPU run, written as each tool would write it, and the real samples beside the repository."""

import csv
import json
import sqlite3
from contextlib import closing

import pytest

from tests.rig.tools import ROOT

# Two processes that use the same correlation ids. Times are nanoseconds after an origin too large for a float.
ORIGIN = 8_819_330_200_067_001
RANGES = [  # process, thread, text, size, start, end
    (1, 11, "fusedpool.evict", 256, 1000, 2000),
    (1, 11, "fusedpool.evict", 128, 3000, 3500),
    (1, 11, "fusedpool.audit", None, 5000, 9000),
    (1, 11, "fusedpool.settle", None, 5000, 6000),
    (1, 11, "forward", None, 0, 20000),
    (2, 21, "fusedpool.free", 7, 1000, 1900),
]
CALLS = [  # process, thread, name after its cuda or hip, correlation, start, end
    (1, 11, "MemcpyAsync", 1, 1100, 1130),
    (1, 11, "LaunchKernel", 2, 1200, 1250),
    (1, 12, "LaunchKernel", 3, 1300, 1370),  # on another thread, while the range is open
    (1, 12, "DeviceSynchronize", 4, 1400, 1500),
    (1, 11, "StreamWaitEvent", 5, 1600, 1610),  # the device waits, and the host does not
    (1, 11, "StreamSynchronize", 6, 2500, 2600),  # between two ranges
    (1, 11, "LaunchKernel", 7, 3100, 3140),
    (1, 11, "EventSynchronize", 8, 5100, 5900),
    (1, 11, "Memcpy", 9, 7000, 7300),  # after the inner range has closed
    (2, 21, "LaunchKernel", 2, 1200, 1211),
    (2, 21, "StreamSynchronize", 3, 1300, 1801),
]
KERNELS = [  # process, name, correlation, start, end; each runs after its range has closed
    (1, "fusedpool_evict", 2, 2100, 2403),
    (1, "gemm<float, 8>(int, int)", 3, 2410, 4410),
    (1, "fusedpool_evict", 7, 4500, 4601),
    (1, "gemm<float, 8>(int, int)", 99, 9500, 9600),  # launched before the capture began
    (2, "fusedpool_free", 2, 2000, 2077),
]
COPIES = [(1, 1, 2010, 2033, 64), (1, 9, 7100, 7200, 8)]  # process, correlation, start, end, bytes


def shared_sample(name):
    path = ROOT.parent / "shared" / "profiler-samples" / name
    if not path.exists():
        pytest.skip(f"{name} is other people's data, kept outside the repository in ../shared/profiler-samples")
    return path


def write_nsys(folder, name="run.sqlite"):
    strings = {}

    def string(text):
        return strings.setdefault(text, len(strings))

    def global_id(process, thread=0):
        return 1 << 48 | process << 24 | thread

    tables = {
        "NVTX_EVENTS (start, end, eventType, globalTid, text, textId, int64Value)": [
            *(
                (ORIGIN + a, ORIGIN + b, 59, global_id(p, t), None, string(text), size)
                for p, t, text, size, a, b in RANGES
            ),
            (ORIGIN, None, 75, global_id(1, 11), "fusedpool", None, None),  # the domain's creation
            (ORIGIN + 30000, None, 59, global_id(1, 11), "fusedpool.tick", None, None),  # never closed
        ],
        "CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId)": [
            (ORIGIN + a, ORIGIN + b, global_id(p, t), n, string(f"cuda{call}_v3020")) for p, t, call, n, a, b in CALLS
        ],
        "CUPTI_ACTIVITY_KIND_KERNEL (start, end, globalPid, correlationId, demangledName)": [
            (ORIGIN + a, ORIGIN + b, global_id(p), n, string(kernel)) for p, kernel, n, a, b in KERNELS
        ],
        "CUPTI_ACTIVITY_KIND_MEMCPY (start, end, globalPid, correlationId, bytes, copyKind, dstKind)": [
            (ORIGIN + a, ORIGIN + b, global_id(p), n, size, 1, 2) for p, n, a, b, size in COPIES
        ],
        "StringIds (id, value)": [(number, text) for text, number in strings.items()],
    }
    with closing(sqlite3.connect(folder / name)) as database, database:
        database.execute("PRAGMA page_size = 512")
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table}")
            database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
    return folder / name


def write_rocprofv3(folder):
    api = ("Domain", "Function", "Process_Id", "Thread_Id", "Correlation_Id")
    files = {
        ("marker_api", api): [
            (p, "MARKER_CORE_RANGE_API", f"{text} size={size}" if size else text, p, t, 50, a, b)
            for p, t, text, size, a, b in RANGES
        ],
        ("hip_api", api): [(p, "HIP_RUNTIME_API", f"hip{call}", p, t, n, a, b) for p, t, call, n, a, b in CALLS],
        ("kernel", ("Kind", "Kernel_Name", "Correlation_Id")): [(p, "KERNEL_DISPATCH", *rest) for p, *rest in KERNELS],
        ("memory_copy", ("Kind", "Direction", "Correlation_Id")): [
            (p, "MEMORY_COPY", "MEMORY_COPY_HOST_TO_DEVICE", n, a, b) for p, n, a, b, _ in COPIES
        ],
    }
    host = folder / "host"
    host.mkdir(parents=True)
    (host / "1_agent_info.csv").write_text('"Node_Id","Name"\n1,"gfx942"\n')
    for (kind, header), rows in files.items():
        for process in {row[0] for row in rows}:
            with (host / f"{process}_{kind}_trace.csv").open("w", newline="") as file:
                writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
                writer.writerow((*header, "Start_Timestamp", "End_Timestamp"))
                writer.writerows((*cells, ORIGIN + a, ORIGIN + b) for p, *cells, a, b in rows if p == process)
    return folder


def write_torch(folder):
    def event(process, category, name, thread, start, end, **args):
        text = json.dumps({"ph": "X", "cat": category, "name": name, "pid": process, "tid": thread, "args": args})
        micro, nano = divmod(ORIGIN + start, 1000)
        return process, f'{text[:-1]}, "ts": {micro}.{nano:03}, "dur": {(end - start) / 1000}}}'

    events = [
        *(
            event(p, category, text, t, a, b, **({"Concrete Inputs": [str(size)]} if size else {}))
            for p, t, text, size, a, b in RANGES
            for category in ("user_annotation", "gpu_user_annotation")
        ),
        *(event(p, "cuda_runtime", f"cuda{call}", t, a, b, correlation=n) for p, t, call, n, a, b in CALLS),
        *(event(p, "kernel", kernel, 7, a, b, correlation=n) for p, kernel, n, a, b in KERNELS),
        *(
            event(p, "gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 7, a, b, correlation=n, bytes=size)
            for p, n, a, b, size in COPIES
        ),
        event(1, "cpu_op", "aten::_local_scalar_dense", 11, 1700, 1710),  # of a CPU tensor: no call waited
    ]
    for process in (1, 2):
        lines = ",\n".join(text for owner, text in events if owner == process)
        (folder / f"torch-{process}.json").write_text(f'{{"traceEvents": [\n{lines}\n]}}')
    return folder


WRITERS = {"nsys": write_nsys, "rocprofv3": write_rocprofv3, "torch": write_torch}
