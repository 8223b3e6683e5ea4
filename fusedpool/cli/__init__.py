"""The `fusedpool` command. Each subcommand is one file here, and one `app.command` line below."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from fusedpool import BackendError, __version__
from fusedpool.autotune.store import StoreError
from fusedpool.cli._machine import describe_failure, drop_unwritable_output
from fusedpool.cli._terminal import CheckFailed, InputError, print_error, warn
from fusedpool.cli.bench import bench
from fusedpool.cli.doctor import doctor
from fusedpool.cli.profile import profile
from fusedpool.cli.replay import replay
from fusedpool.cli.tune import tune
from fusedpool.profiles.timeline import ProfileError
from fusedpool.replay.trace import ReplayError

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
app.command(short_help="Run a request trace through the real pools.")(replay)
app.command(short_help="Time the scheduler, or each operation, beside stock SGLang.")(bench)
app.command(short_help="Find and save the fastest kernel settings for a device.")(tune)
app.command(short_help="Check the install, and every back end that can run here.")(doctor)
app.add_typer(profile, name="profile", short_help="Capture or summarize a timeline of pool operations.")

# typer exports no name for its usage errors, and they moved when it stopped depending on click.
_UsageError: Any = typer.BadParameter.__base__


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fusedpool {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """KV page, sliding-window and Mamba state pools for LLM servers, on fused device kernels.

    \b
    Example:
      fusedpool replay --burst 256x4096x3072 --model swa
    """


def main(args: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status: 0, 1 for a failed check, 2 if it cannot be done."""
    streams = sys.stdout, sys.stderr  # After a closed pipe, typer puts wrappers in their place.
    try:
        status = _run(sys.argv[1:] if args is None else args)
        if sys.stdout:
            sys.stdout.flush()  # A short output meets a full disk only here.
    except (Exception, SystemExit) as error:
        if (failure := describe_failure(error)) is None:
            raise
        print_error(failure)
        status = 2
    drop_unwritable_output(*streams)
    return status


def _run(args: Sequence[str]) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        try:
            status = typer.main.get_command(app).main(list(args) or ["--help"], "fusedpool", standalone_mode=False)
        except _UsageError as error:
            print_error(error.format_message())
            return 2
        except (CheckFailed, InputError, BackendError, ProfileError, ReplayError, StoreError) as error:
            print_error(str(error))
            return 1 if isinstance(error, CheckFailed) else 2
        except typer.Abort:
            return 130
    return status if isinstance(status, int) else 0
