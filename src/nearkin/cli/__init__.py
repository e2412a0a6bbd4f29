"""The command line: arguments in, tables and files out."""

import gc
import signal
import sys

from nearkin._utils.messages import using_spelling
from nearkin.cli.flags import as_flag

_USAGE_ERROR = 2
_INTERRUPTED = 130
# Importing and compiling make millions of lasting objects. At Python's own threshold, the garbage
# collector goes through them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def _fail(message: object) -> int:
    print("nearkin:", *str(message).split(), file=sys.stderr)
    return _USAGE_ERROR


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit code. A user error prints one line, with no traceback."""
    try:
        import typer

        from nearkin.cli.commands import app

        arguments = sys.argv[1:] if arguments is None else arguments
        try:
            with using_spelling(as_flag):
                return app(arguments or ["--help"], "nearkin", standalone_mode=False) or 0
        except typer.TyperException as error:
            return _fail(error.format_message())
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        return _fail(str(error) or "There is not enough memory for this table.")


def run() -> None:
    """Run as a process. SIGTERM and SIGHUP unwind like Ctrl-C, so no partial file is left."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Windows has no SIGHUP, and under nohup it is to stay ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    code = main()
    gc.freeze()  # Spares the exit a last collection.
    sys.exit(code)
