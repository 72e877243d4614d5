"""Chooses the subcommand, and turns every expected failure into one line."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from gputensor.cli import doctor, evaluate, generate, plan, train
from gputensor.core.errors import Error
from gputensor.core.ranks import known_ranks
from gputensor.train import Stopped
from gputensor.train.recipe import UsageError
from gputensor.version import __version__

_COMMANDS = {
    "train": (train, "train or fine-tune a language model on chats or text"),
    "generate": (generate, "continue a prompt with a language model"),
    "eval": (evaluate, "measure a language model's loss and perplexity"),
    "plan": (plan, "tell whether a training run fits a GPU, on any machine"),
    "doctor": (doctor, "check the installation and the GPUs"),
}
_CLOSED_PIPE = 141  # what a shell reports for a process that SIGPIPE ended


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break once a flag with the same start is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def _parser() -> _Parser:
    parser = _Parser(prog="gputensor", description="Train and run language models.")
    parser.add_argument("--version", action="version", version=f"gputensor {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    return parser


def _run(argv: list[str]) -> int:
    parser = _parser()
    if argv and argv[0] not in _COMMANDS:
        parser.parse_args(argv[:1])  # --help, --version or an error
    chosen, _ = parser.parse_known_args(argv)
    if "run" not in chosen:
        parser.error(f"give a command: {', '.join(_COMMANDS)}")
    # Only a parser without subcommands lets files stand on both sides of a flag. It then forgets
    # a `--`, which a prompt that starts with a dash needs.
    parse = chosen.parser.parse_args if "--" in argv else chosen.parser.parse_intermixed_args
    status: int = chosen.run(parse(argv[1:]))
    sys.stdout.flush()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run `gputensor` with these arguments, by default the process's, and give its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot show
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:
        # Python flushes stdout once more as it exits, which would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _CLOSED_PIPE
    except Stopped as stopped:
        return _fail(str(stopped), 128 + stopped.signal)
    except KeyboardInterrupt:
        return _fail("interrupted", 128 + signal.SIGINT)
    except UsageError as error:
        return _fail(str(error), 2)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (Error, MemoryError) as error:
        return _fail(str(error) or "out of memory")


def _fail(message: str, status: int = 1) -> int:
    ranks = known_ranks()
    who = f"gputensor: rank {ranks.rank}:" if ranks.rank else "gputensor:"
    line = " ".join([who, *message.splitlines()])  # in one write, or another rank's would split it
    ranks.fail(message, partial(print, generate.visible(line), file=sys.stderr), status)
    return status
