"""Waits show on a terminal and in a notebook, and leave nothing behind."""

import io
import os
import re
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import nearkin as nk
from nearkin._utils import progress
from nearkin._utils.progress import as_job, job, paused, report, tracked
from nearkin.simd.compiler import kernel


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """Give the lines as a terminal would show them."""
        lines = []
        for written in self.getvalue().split("\n"):
            line = ""
            for part in written.split("\r"):
                line = part + line[len(part) :]
            lines.append(line.rstrip())
        return lines


@pytest.fixture
def use_stderr(monkeypatch):
    """Pytest replaces standard error after the fixtures have run, so a test must do it itself."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NEARKIN_PROGRESS", raising=False)

    def use(stream, delay=0):
        monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
        monkeypatch.setattr(sys, "stderr", stream)
        return stream

    return use


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def draw():
    """Draw now, as the background thread does from time to time."""
    if progress._wait is not None:
        progress._wait.draw()


def test_a_wait_shows_its_jobs_unasked_and_an_error_erases_them(use_stderr):
    terminal = use_stderr(Terminal())
    steps = tracked("Inner", "abc")  # It outlives the error.

    @as_job("Outer")
    def work():
        next(steps), next(steps)
        report("Rows", 1200)
        expected = "Outer > Inner (2 of 3) > Rows (1,200 rows): "
        wait_until(lambda: terminal.screen()[0].startswith(expected))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work()
    next(steps)
    draw()
    assert terminal.screen() == [""]


def test_a_job_stays_after_its_steps_and_a_long_line_keeps_the_innermost(use_stderr):
    terminal = use_stderr(Terminal())
    with job("Outer"):
        list(tracked("Outer", "ab"))
        with job("Middle " * 12), job("Inner"):
            draw()
            assert terminal.screen()[0].startswith("Outer > Inner: ")
        draw()
        assert terminal.screen()[0].startswith("Outer: ")
        assert terminal.screen()[0].endswith(" s")


def test_printed_lines_are_not_mixed_with_the_status(use_stderr):
    terminal = use_stderr(Terminal())
    with job("A job with a long name"):
        draw()
        with paused():
            print("note", file=terminal)
        draw()
    assert terminal.screen() == ["note", ""]


@pytest.mark.parametrize("case", ["short", "pipe", "dumb", "off", "thread", "worker"])
def test_nothing_is_written(use_stderr, monkeypatch, case):
    stream = use_stderr(io.StringIO() if case == "pipe" else Terminal(), 60 * (case == "short"))
    if case == "dumb":
        monkeypatch.setenv("TERM", "dumb")
    if case == "off":
        monkeypatch.setenv("NEARKIN_PROGRESS", "0")
    if case == "worker":
        monkeypatch.setattr(progress.multiprocessing, "parent_process", object)
    work = as_job("Work")(draw)
    if case == "thread":
        (thread := threading.Thread(target=work)).start()
        thread.join()
    else:
        work()
    assert stream.getvalue() == ""


def test_a_notebook_gets_one_output_that_ends_empty(use_stderr, monkeypatch):
    stream = use_stderr(io.StringIO())
    outputs = []

    def display(data, raw, display_id):
        outputs.append(output := dict(data))
        return SimpleNamespace(update=lambda data, raw: output.update(data))

    shell = SimpleNamespace(kernel=object())
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    with job("Outer"):
        draw()
        with job("Inner"):
            draw()
            assert outputs[0]["text/plain"].startswith("Outer > Inner: ")
    assert (outputs, stream.getvalue()) == ([{"text/plain": ""}], "")


@pytest.fixture
def names(monkeypatch):
    """The outermost job of each wait."""
    names = []
    waiting = progress._waiting
    monkeypatch.setattr(progress, "_waiting", lambda *args: names.append(args[1]) or waiting(*args))
    return names


def test_compiling_is_shown_but_not_that_of_other_packages(use_stderr, monkeypatch, names):
    terminal = use_stderr(Terminal())
    monkeypatch.setattr("nearkin.simd.compiler.enable_cache", lambda dispatcher: None)

    def double(value):
        return 2 * value

    assert (kernel(double)(1), names) == (2, [])
    double.__module__ = "nearkin.simd.compiler"
    assert (kernel(double)(1), names) == (2, ["Compiling for first use"])
    assert (progress._wait, terminal.screen()) == (None, [""])


ROWS = np.random.default_rng(0).random((60, 3))
Y = (ROWS[:, 0] > 0.5).astype(int)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("Building the index", lambda: nk.Index(ROWS)),
        ("Searching", lambda: nk.Index(ROWS).search(ROWS, 3)),
        ("Searching", lambda: nk.Index(ROWS).within(ROWS, 0.1)),
        ("Searching", lambda: nk.NearestNeighbors().fit(ROWS).kneighbors()),
        ("Predicting", lambda: nk.KNeighborsClassifier().fit(ROWS, Y).predict(ROWS)),
        ("Choosing k", lambda: nk.KNeighborsClassifierCV([1, 3]).fit(ROWS, Y)),
        ("Tuning", lambda: nk.AutoClassifier().fit(ROWS, Y)),
        ("Predicting", lambda: nk.AutoClassifier().fit(ROWS, Y).predict(ROWS)),
        ("Scoring on held-out rows", lambda: nk.evaluate(nk.KNeighborsClassifier(), ROWS, Y)),
        ("Diagnosing", lambda: nk.diagnostics.diagnose(ROWS)),
    ],
)
def test_the_librarys_calls_are_waits(use_stderr, names, name, call):
    use_stderr(Terminal())
    call()
    assert names[-1] == name


@pytest.mark.skipif(os.name != "posix", reason="needs a terminal")
def test_a_real_terminal_gets_the_line_and_a_real_pipe_nothing():
    script = "from nearkin._utils.progress import job\nwith job('Work'): "
    command = [sys.executable, "-c", script + "input()"]
    environment = os.environ | {"TERM": "xterm", "NEARKIN_PROGRESS": "1"}
    screen, terminal = os.openpty()
    pipes = {"stdin": subprocess.PIPE, "env": environment}
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, **pipes) as piped,
        subprocess.Popen(command, stderr=terminal, **pipes) as watched,
    ):
        os.close(terminal)
        shown = b""
        while not re.search(rb"Work: [2-9] s", shown):
            shown += os.read(screen, 4096)
        watched.communicate(b"\n")
        assert piped.communicate(b"\n") == (None, b"")
    os.close(screen)
    assert b"Work: 0 s" not in shown
