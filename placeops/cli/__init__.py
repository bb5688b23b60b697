"""The `placeops` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import sys
from collections.abc import Sequence

from rich.console import Console

import placeops
from placeops.testing.reports.termination import Terminated

from . import bench, check, demo, diff, info, ops, replay, run, warmup
from .tables import console_width

_COMMANDS = {
    "info": info,
    "ops": ops,
    "demo": demo,
    "run": run,
    "check": check,
    "bench": bench,
    "replay": replay,
    "diff": diff,
    "warmup": warmup,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="placeops", description=placeops.__doc__)
    parser.add_argument("--version", action="version", version=placeops.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a check failed, and 2 if the command could not run."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a message's symbols
        sys.stdout.reconfigure(errors="backslashreplace")
    options = build_parser().parse_args(argv)
    # Names and messages come from users and drivers, so none of it is read as markup.
    console = Console(markup=False, emoji=False, highlight=False, width=console_width())
    try:
        status: int = _COMMANDS[options.command].run(options, console)
    except (placeops.PlaceopsError, OSError) as error:
        print(f"placeops: {error}", file=sys.stderr)
        return 2
    except Terminated:
        print("placeops: terminated", file=sys.stderr)
        return 143
    except KeyboardInterrupt:
        print("placeops: interrupted", file=sys.stderr)
        return 130
    return status
