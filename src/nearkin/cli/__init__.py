"""The command line: arguments in, tables and files out."""

import gc
import re
import signal
import sys

_USAGE_ERROR = 2
_INTERRUPTED = 130
# Importing and compiling make millions of lasting objects. At Python's own threshold, the garbage
# collector goes through them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000
# The arguments of the Python API that a flag sets. The API's messages start with their names.
_FLAGS = {
    "aggregate": "--aggregate",
    "coverage": "--coverage",
    "groups": "--group",
    "kinds": "--kind",
    "metric": "--metric",
    "n_neighbors": "-k",
    "text_encoder": "--text-encoder",
    "time": "--time",
    "weights": "--weights",
}
_ARGUMENT = re.compile(rf"^({'|'.join(_FLAGS)})(?:=| (?=must|needs|takes|does|has|is) ?)")
# Phrases of the API's messages that mean nothing on the command line.
_PYTHON_PHRASES = {
    r"(?<=must be )a callable or ": "",
    r" precomputed, pyfunc,": "",
    r" of X(?=, but haversine|; fill it in|, before the end)": " of the data",
    r" of Q(?=, but haversine|; fill it in|, before the end)": " of the queries",
    r"pass np\.radians\(\w\), or .*True}": "convert degrees to radians first",
    r", or a plain estimator": ". The commands neighbors and diagnose take other metrics",
    r"use metric='nan_euclidean'": "use a model that takes gaps",
}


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
    for phrase, replacement in _PYTHON_PHRASES.items():
        message = re.sub(phrase, replacement, message)
    return _ARGUMENT.sub(lambda argument: f"{_FLAGS[argument[1]]} ", message)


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
    """Run as a process. SIGTERM and SIGHUP unwind like Ctrl-C, so no partial file is left."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Windows has no SIGHUP, and under nohup it is to stay ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    code = main()
    gc.freeze()  # Spares the exit a last collection.
    sys.exit(code)
