"""Runs an unedited script under a memory budget."""

import argparse
import atexit
import builtins
import os
import runpy
import sys
import types
from pathlib import Path

import torch

from . import _offload, budget
from ._allowances import Allowances
from ._budget import is_failure
from ._native import _C


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m torch_dtr", description=__doc__, allow_abbrev=False
    )
    parser.add_argument(
        "--budget",
        required=True,
        help="a size such as 2GiB, a share such as 80%%, 'auto', 'min', or 'none' to only measure",
    )
    # torchrun takes --log for an abbreviation of its own options.
    parser.add_argument("--log", "--log-file", metavar="FILE", help="write a log for the simulator")
    parser.add_argument("--log-steps", type=int, metavar="N", help="end the log after N steps")
    parser.add_argument("--policy", help="what to evict (default: auto)")
    parser.add_argument("--device", help="default: this rank's accelerator, else the CPU")
    parser.add_argument(
        "--no-strict", action="store_true", help="go over the limit rather than fail"
    )
    parser.add_argument("--max-slowdown", type=float, help="where thrashing begins (default: 3)")
    parser.add_argument(
        "--offload", metavar="WHERE", help="also evict by moving: to 'host', or to a folder"
    )
    parser.add_argument(
        "--offload-limit", default="auto", metavar="SIZE", help="the most bytes to keep there"
    )
    parser.add_argument(
        "--offload-optimizer", action="store_true", help="let optimizer state go there too"
    )
    parser.add_argument(
        "--offload-model",
        action="store_true",
        help="let weights, gradients and optimizer state go there, also while they are loaded",
    )
    parser.add_argument("--no-tiles", action="store_true", help="run every operator whole")
    parser.add_argument(
        "--inexact",
        action="store_true",
        help="let products and sums run by tiles too, which may round otherwise",
    )
    parser.add_argument(
        "--allow-replay",
        action="append",
        default=[],
        metavar="NAME",
        help="an operator ('mylib::norm') or an autograd.Function ('FusedNorm') whose results may "
        "be recomputed; takes patterns ('mylib::*') and may be repeated",
    )
    parser.add_argument("--quiet", action="store_true", help="print no statistics at the end")
    parser.add_argument(
        "--explain", action="store_true", help="print what held the memory at the peak, and why"
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    parser.add_argument("script", help="a file, or with -m a module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser


def _device_of_this_rank() -> torch.device | None:
    """The script has yet to select its device, so the current one would be the first for all."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "LOCAL_RANK" not in os.environ:
        return None
    index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
    return torch.device(accelerator.type, index)


def _log_of_this_rank(log: str | None) -> str | None:
    if log is None or "{rank}" in log or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return log
    path = Path(log)
    return str(path.with_stem(path.stem + ".{rank}"))


def _run_as_main(name: str, is_module: bool, arguments: list[str]) -> None:
    """As `python` itself would. runpy's public functions would take __main__ back at the end."""
    sys.argv = [name, *arguments]
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    if is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
        return
    script = Path(name)
    sys.path[0] = str(script.resolve().parent)
    module.__file__ = str(script.absolute())
    exec(compile(script.read_bytes(), module.__file__, "exec"), vars(module))


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    if not options.is_module and not Path(options.script).is_file():
        parser.error(f"there is no script {options.script}; to run a module, put -m before it")
    if options.log_steps is not None and options.log is None:
        parser.error("--log-steps needs --log")
    if (options.offload_optimizer or options.offload_model) and options.offload is None:
        parser.error(
            f"--offload-{'model' if options.offload_model else 'optimizer'} needs --offload"
        )
    _offload.offloads_every_optimizer = options.offload_optimizer
    try:
        allowances = Allowances(options.allow_replay)
        scope = budget(
            None if options.budget.lower() == "none" else options.budget,
            device=options.device or _device_of_this_rank(),
            policy=options.policy,
            strict=not options.no_strict,
            log=_log_of_this_rank(options.log),
            log_steps=options.log_steps,
            max_slowdown=options.max_slowdown,
            offload=options.offload,
            offload_limit=options.offload_limit,
            offload_model=options.offload_model,
            tiles=not options.no_tiles,
            exact=not options.inexact,
        )
        run = scope.__enter__()
    except (ValueError, OSError) as error:
        parser.error(str(error))

    # Not when the script's body ends: its threads and exit handlers are still to run.
    @atexit.register
    def finish() -> None:
        try:
            scope.__exit__(None, None, None)
        except OSError as error:
            print(f"torch_dtr: {error}", file=sys.stderr)
        for name in allowances.find_unmatched():
            print(f"torch_dtr: nothing has matched --allow-replay {name}", file=sys.stderr)
        if not options.quiet:
            print(run.stats, file=sys.stderr)
        if options.explain:
            print(run.explain(), file=sys.stderr)

    try:
        _run_as_main(options.script, options.is_module, options.arguments)
    except BaseException as ending:
        if is_failure(ending):
            _C.note_failure(None)
            raise
    # An exit handler cannot change the exit status, so a log that is cut short is noticed here.
    try:
        _C.flush_logs()
    except OSError:
        sys.exit(1)


if __name__ == "__main__":
    main()
