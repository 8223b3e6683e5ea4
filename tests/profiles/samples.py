"""One made-up GPU run, written as each tool would write it, and the real samples beside the repository."""

import csv
import gzip
import json
import re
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
    return write_tables(folder / name, tables)


def write_tables(path, tables, script=""):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA page_size = 512")
        for table, rows in tables.items():
            database.execute(f"CREATE TABLE {table}")
            database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)
        database.executescript(script)
    return path


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow((*header, "Start_Timestamp", "End_Timestamp"))
        writer.writerows((*cells, ORIGIN + a, ORIGIN + b) for *cells, a, b in rows)


# As rocprofv3 records them: process, domain, call, a range's text, thread, correlation, start, end
REGIONS = [
    *(
        (p, "MARKER_CORE_RANGE_API", "roctxThreadRangeA", f"{text} size={size}" if size else text, t, n, a, b)
        for n, (p, t, text, size, a, b) in enumerate(RANGES, 50)
    ),
    *((p, "HIP_RUNTIME_API_EXT", f"hip{call}", None, t, n, a, b) for p, t, call, n, a, b in CALLS),
    (1, "MARKER_CORE_RANGE_API", "roctxMarkA", "fusedpool.mark", 11, 70, 1050, 1050),
    (1, "MARKER_CORE_RANGE_API", "roctxGetThreadId", None, 11, 71, 1060, 1061),
    (1, "MARKER_CONTROL_API", "roctxProfilerResume", None, 11, 72, 1070, 1071),
    (1, "HSA_CORE_API", "hsa_signal_wait_scacquire", None, 11, 73, 5200, 5800),
]


def csv_traces():
    """Each kind's header and rows. A row begins with its process, which is no column."""
    return {
        "regions": (
            ("Domain", "Function", "Process_Id", "Thread_Id", "Correlation_Id"),
            [(p, domain, text or call, p, *rest) for p, domain, call, text, *rest in REGIONS],
        ),
        "kernel": (("Kind", "Kernel_Name", "Correlation_Id"), [(p, "KERNEL_DISPATCH", *rest) for p, *rest in KERNELS]),
        "memory_copy": (
            ("Kind", "Direction", "Correlation_Id"),
            [(p, "MEMORY_COPY", "MEMORY_COPY_HOST_TO_DEVICE", n, a, b) for p, n, a, b, _ in COPIES],
        ),
    }


def write_rocprofv3(folder):
    traces = csv_traces()
    header, regions = traces.pop("regions")
    for api in ("hip", "hsa", "marker"):
        traces[f"{api}_api"] = header, [row for row in regions if row[1].startswith(api.upper())]
    host = folder / "host"
    host.mkdir(parents=True)
    (host / "1_agent_info.csv").write_text('"Node_Id","Name"\n1,"gfx942"\n')
    for kind, (header, rows) in traces.items():
        for process in {row[0] for row in rows}:
            write_csv(host / f"{process}_{kind}_trace.csv", header, [cells for p, *cells in rows if p == process])
    return folder


def write_rocpd_csv(folder):
    """As `rocpd convert` writes several databases."""
    for kind, (header, rows) in csv_traces().items():
        write_csv(folder / f"out_{kind}_trace.csv", ("Guid", *header), [(f"guid-{p}", *cells) for p, *cells in rows])
    return folder


def write_rocpd(folder):
    """As `rocpd merge` leaves it, with both processes, from a release that does not name regions by their text."""
    tables = {
        "rocpd_region (guid, category, name, extdata, tid, stack_id, start, end)": [
            (f"guid-{p}", domain, call, json.dumps({"message": text} if text else {}), t, n, ORIGIN + a, ORIGIN + b)
            for p, domain, call, text, t, n, a, b in REGIONS
        ],
        "rocpd_kernel_dispatch (guid, name, stack_id, start, end)": [
            (f"guid-{p}", kernel, n, ORIGIN + a, ORIGIN + b) for p, kernel, n, a, b in KERNELS
        ],
        "rocpd_memory_copy (guid, size, stack_id, start, end)": [
            (f"guid-{p}", size, n, ORIGIN + a, ORIGIN + b) for p, n, a, b, size in COPIES
        ],
    }
    views = {"regions": "region", "kernels": "kernel_dispatch", "memory_copies": "memory_copy"}
    script = "".join(f"CREATE VIEW {view} AS SELECT *, 0 AS corr_id FROM rocpd_{name};" for view, name in views.items())
    return write_tables(folder / "1_results.db", tables, script)


def write_rocprof_json(folder):
    def record(number, start, end, **more):
        stamps = {"start_timestamp": ORIGIN + start, "end_timestamp": ORIGIN + end}
        return {"correlation_id": {"internal": number, "external": 0}, **stamps, **more}

    def entry(process):
        regions = [row[1:] for row in REGIONS if row[0] == process]
        kinds, calls = (sorted({row[place] for row in regions}) for place in (0, 1))
        names = sorted({row[1] for row in KERNELS if row[0] == process})
        records = {
            f"{api}_api": [
                record(n, a, b, kind=kinds.index(domain), operation=calls.index(call), thread_id=t)
                for domain, call, _, t, n, a, b in regions
                if domain.startswith(api.upper())
            ]
            for api in ("hip", "hsa", "marker")
        }
        records["kernel_dispatch"] = [
            record(n, a, b, dispatch_info={"kernel_id": names.index(name)})
            for p, name, n, a, b in KERNELS
            if p == process
        ]
        records["memory_copy"] = [record(n, a, b, bytes=size) for p, n, a, b, size in COPIES if p == process]
        return {
            "strings": {
                "buffer_records": [{"kind": kind, "operations": calls} for kind in kinds],
                "marker_api": [{"key": n, "value": text} for _, _, text, _, n, _, _ in regions if text],
            },
            "kernel_symbols": [
                {"kernel_id": n, "kernel_name": f"_Z{n}.kd", "formatted_kernel_name": name}
                for n, name in enumerate(names)
            ],
            "buffer_records": records,
        }

    (folder / "1_results.json").write_text(json.dumps({"rocprofiler-sdk-tool": [entry(1), entry(2)]}))
    return folder / "1_results.json"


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


def write_old_torch(folder):
    old = {"cuda_runtime": "Runtime", "kernel": "Kernel", "gpu_memcpy": "Memcpy", "cpu_op": "Operator"}
    for path in write_torch(folder).iterdir():
        text = path.read_text().replace('"user_annotation", "name": "fusedpool', '"cpu_op", "name": "fusedpool')
        path.write_text(re.sub(r'(?<="cat": ")\w+', lambda found: old.get(found[0], found[0]), text))
    return folder


def merge(traces, label="[TP{rank:02}-DP00] {pid}"):
    """What SGLang's `merge_profiles` makes of a file for each rank. Timestamps pass through floats."""
    events = [
        event | {"pid": label.format(rank=rank, pid=event["pid"])}
        for rank, path in enumerate(traces)
        for event in json.loads(path.read_text())["traceEvents"]
    ]
    merged = traces[0].with_name("merged-run.trace.json.gz")
    merged.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    return merged


WRITERS = {  # The first word is the tool.
    "nsys": write_nsys,
    "rocprofv3 csv": write_rocprofv3,
    "rocprofv3 converted": write_rocpd_csv,
    "rocprofv3 db": write_rocpd,
    "rocprofv3 json": write_rocprof_json,
    "torch": write_torch,
    "torch old": write_old_torch,
}
