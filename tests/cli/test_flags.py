"""Messages name options through `option`, and only the command line writes them as flags."""

import ast
import re
import threading
from pathlib import Path

import pytest
import typer

import nearkin as nk
from nearkin._utils.messages import for_caller, option, using_spelling
from nearkin._utils.threads import map_each
from nearkin.cli.commands import app
from nearkin.cli.flags import as_flag

SOURCE = Path(nk.__file__).parent
LOWER_FILES = [
    path
    for path in SOURCE.rglob("*")
    if path.suffix in (".py", ".pyi", ".html", ".js") and SOURCE / "cli" not in path.parents
]
FLAGS = {
    flag
    for command in typer.main.get_command(app).commands.values()
    for parameter in command.params
    for flag in parameter.opts + parameter.secondary_opts
}


def named_options(path):
    """Yield the name of each option that a file's messages name, with True or False if given."""
    text = path.read_text("utf-8")
    if path.suffix != ".py":
        yield from ((name, None) for name in re.findall(r'\boption\("(\w+)"', text))
        return
    for node in ast.walk(ast.parse(text if "option(" in text else "")):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "option":
            name, value, *_ = [getattr(one, "value", None) for one in node.args] + [None]
            if isinstance(name, str):
                yield name, value if isinstance(value, bool) else None


def test_no_file_below_the_command_line_holds_a_flag():
    flag = re.compile(r"""(?<![-\w(])--[a-z][-a-z]*|(?:(?<=[a-z] )|(?<=["'`]))-k\b""")
    found = {path.name: flag.findall(path.read_text("utf-8")) for path in LOWER_FILES}
    assert {name: flags for name, flags in found.items() if flags} == {}


def test_every_option_that_a_message_names_is_a_flag():
    named = {as_flag(*one) for path in LOWER_FILES for one in named_options(path)}
    assert {"--kind", "--month-first", "--out", "-k"} <= named <= FLAGS


@pytest.mark.parametrize(
    ("arguments", "in_python", "as_typed"),
    [
        (["max_distance"], "max_distance", "--max-distance"),
        (["k", 5], "k=5", "-k 5"),
        (["header", False], "header=False", "--no-header"),
        (["kinds", {"zip": "category"}], "kinds={'zip': 'category'}", "--kind zip=category"),
        (["kinds", {"a $b": "ignore"}], "kinds={'a $b': 'ignore'}", "--ignore 'a $b'"),
        (["missing", "\x1b[0m"], r"missing='\x1b[0m'", r"--missing '\x1b[0m'"),
    ],
)
def test_each_caller_reads_its_own_spelling(arguments, in_python, as_typed):
    with using_spelling(as_flag):
        assert option(*arguments) == as_typed
        assert for_caller(python="a", command_line="b") == "b"
    assert option(*arguments) == in_python
    assert for_caller(python="a", command_line="b") == "a"


def test_the_threads_of_the_pool_use_the_spelling_too():
    both_running = threading.Barrier(2)

    def spell(name):
        both_running.wait(30)
        return option(name)

    with using_spelling(as_flag):
        assert map_each(spell, ["on", "same"], 2) == ["--on", "--same"]
