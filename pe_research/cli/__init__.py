"""The `pe-research` command. JAX is imported only after parsing, so `--help` answers at once."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from pe_research.cli.arguments import parse
from pe_research.errors import Stopped, UsageError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if runs or laws failed, 2 for a user's mistake, or 128 plus a signal."""
    words = sys.argv[1:] if argv is None else argv
    try:
        arguments = parse(words)
        from pe_research.cli import output

        return output.COMMANDS[arguments.command](arguments)
    except UsageError as error:
        print(f"pe-research: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        advice = " To go on from the last checkpoint, run the same command."
        resumes = {"sweep", "evaluate", "work"} & {*words[:1]}
        print(f"\nStopped.{advice if resumes else ''}", file=sys.stderr)
        return 128 + (stop.signal if isinstance(stop, Stopped) else signal.SIGINT)
    except BrokenPipeError:  # As in `pe-research list tasks | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        print(f"pe-research: {error}. Put that right and run the command again.", file=sys.stderr)
        return 1


def _run_as_process() -> NoReturn:
    """Python would wait at exit for a thread that is still compiling, and has nothing to save."""
    status = main()
    if any(thread.name.startswith("pe-research") for thread in threading.enumerate()):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
