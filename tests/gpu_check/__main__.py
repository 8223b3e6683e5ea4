import argparse
import signal
import sys
from pathlib import Path

from tests import gpu_check
from tests.gpu_check.runner import FINE, ROOT, TOTAL_SECONDS, run_steps
from tests.gpu_check.steps import steps_for


def main(args=None):
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=...", description=gpu_check.__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses what it can")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-check.txt")
    names = [step.name for step in steps_for("cuda")]
    parser.add_argument("--steps", nargs="+", choices=names, metavar="NAME", help=f"only these: {', '.join(names)}")
    options = parser.parse_args(args)
    try:
        import torch

        if options.device == "cuda" and not torch.cuda.is_available():
            parser.exit(2, f"error: torch {torch.__version__} finds no GPU; to rehearse, pass ARGS='--device cpu'\n")
        options.report.open("a").close()
    except ImportError:
        parser.exit(2, f"error: {sys.executable} has no torch; pass PYTHON= one that has\n")
    except OSError as error:
        parser.exit(2, f"error: cannot write {options.report}: {error.strerror}\n")
    steps = [step for step in steps_for(options.device) if step.vital or step.name in (options.steps or names)]
    results = run_steps(steps, options.report, TOTAL_SECONDS)
    left = [result.step.name for result in results if result.status not in FINE]
    again = f"; to run those again, pass ARGS='--steps {' '.join(left)}'"
    print(f"{len(left)} did not pass{again}" if left else "all passed", f"the report is {options.report}", sep="\n")
    return 1 if left else 0


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # a job's time limit, or a lost terminal
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
