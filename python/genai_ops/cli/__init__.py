"""The `genai-ops` command."""

import argparse
import os
import signal
import sys
import threading
from collections.abc import Sequence

import genai_ops
from genai_ops._files import BadFileError
from genai_ops.bench.case import NotMeasured
from genai_ops.bench.worker import WorkerError
from genai_ops.cli import bench, bump, compare, demo, info, quantize, tune
from genai_ops.cli.output import complain


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="genai-ops", description=genai_ops.__doc__)
    parser.add_argument("--version", action="version", version=genai_ops.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (info, demo, bench, compare, tune, quantize, bump):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
    args = parser.parse_args(argv)
    # A scheduler's request to stop then saves what Ctrl-C would.
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        return args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (BadFileError, NotMeasured, WorkerError, OSError) as error:
        complain(str(error))
        return 2
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
