"""An error whose remedy differs between Python and the command line."""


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
