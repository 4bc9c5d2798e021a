"""The `genai-ops` command."""

import argparse
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import genai_ops
from genai_ops._startup import INTERRUPTED
from genai_ops.bench.case import NotMeasured
from genai_ops.bench.worker import WorkerError
from genai_ops.cli import bench, bump, compare, demo, evaluate, explain, info, quantize, tune
from genai_ops.cli.output import complain
from genai_ops.runtime.extras import OldTransformersError
from genai_ops.runtime.files import BadFileError

_EXPECTED = (BadFileError, NotMeasured, WorkerError, OSError, OldTransformersError)
# How torch, C++ and Rust say it, none of them with a MemoryError.
_OUT_OF_MEMORY = re.compile("(?i)can(no|')t allocate memory|out of memory|bad_alloc|MemoryError")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="genai-ops", description=genai_ops.__doc__)
    parser.add_argument("--version", action="version", version=genai_ops.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (info, demo, bench, compare, tune, explain, quantize, evaluate, bump):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
    args = parser.parse_args(argv)
    with _stop_requests() as requests, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        try:
            return args.run(args)
        except BrokenPipeError:  # As after `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except BaseException as error:
            # Another library may have turned the KeyboardInterrupt into an error of its own.
            if requests or isinstance(error, KeyboardInterrupt):
                complain("interrupted")
                return INTERRUPTED
            reason = " ".join(str(error).split())
            if isinstance(error, _EXPECTED):
                complain(reason)
            elif isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(reason):
                complain("out of memory" + f": {reason}" * bool(reason))
            else:
                raise
            return 2


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Lists the signals so far. A scheduler's request to stop saves what Ctrl-C would."""
    requests: list[int] = []

    def interrupt(number: int, _: object) -> None:
        requests.append(number)
        raise KeyboardInterrupt

    with ExitStack() as restore:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield requests
