"""`fusedpool bench`."""

from typing import Annotated

from typer import Option

from fusedpool.bench.harness import REPEATS
from fusedpool.bench.operations.cases import CASES, OPERATIONS
from fusedpool.bench.scheduler.set_ups import BUILT_IN, TARGET_RUNNING
from fusedpool.cli._bench_operations import bench_operations
from fusedpool.cli._bench_output import Settings
from fusedpool.cli._bench_scheduler import TRACE_REQUESTS, Options, bench_scheduler
from fusedpool.cli._terminal import Backend, InputError, JsonFlag, choose_names, open_device_option
from fusedpool.pools.pages import PagePool


def bench(
    operations: Annotated[
        list[str] | None,
        Option("--op", metavar="NAME", help=f"Run only this operation; repeat for more: {', '.join(OPERATIONS)}."),
    ] = None,
    device: Annotated[str, Option(metavar="NAME", help="Where both allocators run: cpu, cuda or cuda:N.")] = "cpu",
    backend: Annotated[Backend, Option(case_sensitive=False, help="Which kernels run.")] = Backend.auto,
    quick: Annotated[bool, Option("--quick", help="One short timed run, which has no spread.")] = False,
    repeats: Annotated[int | None, Option(min=1, metavar="N", help=f"Timed runs of each side ({REPEATS}).")] = None,
    as_json: JsonFlag = False,
    scheduler: Annotated[
        bool, Option("--scheduler", help="Instead: SGLang's real scheduler with no model, stock beside ours.")
    ] = False,
    set_ups: Annotated[
        list[str] | None,
        Option("--set-up", metavar="NAME", help=f"Only this built-in set-up; repeat for more: {', '.join(BUILT_IN)}."),
    ] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Your own model instead. Only its config is read.")
    ] = None,
    server_flags: Annotated[
        str | None, Option(metavar="FLAGS", help="SGLang's flags, in one string, as its server takes them.")
    ] = None,
    running: Annotated[
        list[int] | None,
        Option(min=1, max=1 << 16, metavar="N", help=f"Requests that may run ({TARGET_RUNNING}); repeat for more."),
    ] = None,
    trace: Annotated[
        str | None, Option(metavar="FILE", help="Your own traffic, in a format that replay reads.")
    ] = None,
    chat: Annotated[
        bool,
        Option("--chat", help="Chat traffic that asks for more than it writes, in a pool that is too small for it."),
    ] = False,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help=f"Requests to take from the trace ({TRACE_REQUESTS:,}).")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Of the built-in traffic (0).")] = None,
    no_counts: Annotated[bool, Option("--no-counts", help="Skip the run that counts GPU work.")] = False,
) -> None:
    """Time each operation beside stock SGLang, or beside plain PyTorch where no supported SGLang is installed.

    Exits with 1 if a run fails or the two sides do different work. A missed target is shown, and is not an error.

    \b
    Examples:
      fusedpool bench
      fusedpool bench --op evict --op free --quick --json
      fusedpool bench --scheduler
      fusedpool bench --scheduler --model openai/gpt-oss-20b --trace day.csv --server-flags "--page-size 64"
    """
    options = Options(set_ups, model, server_flags, running, trace, chat, limit, seed, no_counts)
    for name, value in options._asdict().items():
        if not scheduler and value is not None and value is not False:
            raise InputError(f"--{name.replace('_', '-')} needs --scheduler")
    if scheduler and operations:
        raise InputError("--scheduler measures whole steps, so it takes no --op; --set-up chooses among its rows")
    chosen = choose_names("operation", operations, OPERATIONS)
    torch_device = open_device_option(device).torch_device
    # Building a pool refuses a back end that cannot run here, before SGLang's slow import.
    kernels = PagePool(1, device=torch_device, backend=backend.value).stats().backend
    settings = Settings(torch_device, backend.value, repeats or (1 if quick else REPEATS), as_json)
    if scheduler:
        bench_scheduler(options, settings)
    else:
        bench_operations([case for case in CASES if case.operation in chosen], settings, kernels=kernels, quick=quick)
