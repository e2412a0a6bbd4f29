"""The command line: arguments in, tables and files out."""

import signal
import sys

_USAGE_ERROR = 2
_INTERRUPTED = 130


def _fail(message: object) -> int:
    print("nearkin:", *str(message).split(), file=sys.stderr)
    return _USAGE_ERROR


def _message(error: BaseException) -> str:
    """Return an error's message, with a flag in place of a remedy that is meant for Python."""
    from nearkin.tables.errors import AmbiguousCellError

    message = str(error) or "There is not enough memory for this table."
    # The error may quote the one that it replaced, as when a file's name is put in front.
    for source in error, error.__context__:
        if isinstance(source, AmbiguousCellError):
            message = message.replace(source.python_message, source.cli_message)
    return message


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit code. A user error prints one line, with no traceback."""
    try:
        import typer

        from nearkin.cli.commands import app

        arguments = sys.argv[1:] if arguments is None else arguments
        try:
            return app(arguments or ["--help"], "nearkin", standalone_mode=False) or 0
        except typer.TyperException as error:
            return _fail(error.format_message())
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        return _fail(_message(error))


def run() -> None:
    """Run as a process. SIGTERM unwinds like Ctrl-C, so that no partial file is left."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
