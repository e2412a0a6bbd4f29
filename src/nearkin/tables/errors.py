"""Quoting a cell in a message, and an error whose remedy differs on the command line."""


def shortened(text: str, length: int = 60) -> str:
    """Cut text that would swamp a message."""
    return text if len(text) <= length else text[: length - 3] + "..."


class AmbiguousCellError(ValueError):
    """A cell can be parsed in two ways, or in none. Its message gives the remedy for Python.

    The command line has flags in place of arguments, and shows `cli_message` instead.
    """

    def __init__(self, problem: str, python_remedy: str, cli_remedy: str) -> None:
        super().__init__(problem, python_remedy, cli_remedy)  # Pickle rebuilds it from these.
        self.python_message = f"{problem}; {python_remedy}."
        self.cli_message = f"{problem}; {cli_remedy}."

    def __str__(self) -> str:
        return self.python_message
