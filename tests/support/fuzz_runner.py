"""Running a fuzzer: a function that makes an input from a seed, tries it and names the outcome."""

import faulthandler
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from itertools import count

_MAX_ADDRESS_SPACE = 4 << 30
_SLOW_SECONDS = 2
_HUNG_SECONDS = 180  # For a kernel, which no signal interrupts.


def pick(options, rng):
    return options[rng.integers(len(options))]


def count_outcomes(fuzzer, seeds):
    """Try each seed, and raise at the first fault."""
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes[fuzzer(seed)] += 1
        except BaseException as error:
            error.add_note(f"The seed was {seed}: {fuzzer.describe(seed)}.")
            raise
    return outcomes


def _timed(fuzzer, seed):
    """Give a seed's outcome, or raise if it is slow twice. The first time may be compilation."""
    for _ in range(2):
        start = time.process_time()
        outcome = fuzzer(seed)
        if time.process_time() - start < _SLOW_SECONDS:
            return outcome
    raise TimeoutError(f"It took {time.process_time() - start:.0f} s.")


class _Overrun(BaseException):
    """No handler of the product's catches this."""


def _interrupt(*_):
    raise _Overrun


def run_from_command_line(make_fuzzer, max_seconds):
    """Fuzz for SECONDS of CPU time from SEED on, printing each fault and then the counts.

    One input may take `max_seconds`, compilation included.
    """
    import resource  # Windows lacks it, and the tests import this module.

    resource.setrlimit(resource.RLIMIT_AS, (_MAX_ADDRESS_SPACE, _MAX_ADDRESS_SPACE))
    faulthandler.enable()
    signal.signal(signal.SIGPROF, _interrupt)
    seconds, first, *_ = *map(int, sys.argv[1:]), 0
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        fuzzer = make_fuzzer(folder)
        for seed in count(first):
            print(seed, end="\r", file=sys.stderr, flush=True)  # It stays after a crash.
            faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
            try:
                signal.setitimer(signal.ITIMER_PROF, max_seconds)
                outcomes[_timed(fuzzer, seed)] += 1
            except KeyboardInterrupt:
                break
            except BaseException as error:  # A panic in Rust is no Exception.
                outcomes["fault"] += 1
                frames = traceback.extract_tb(error.__traceback__)[-3:]
                place = " ".join(f"{frame.name}:{frame.lineno}" for frame in frames)
                print(f"{seed} {fuzzer.describe(seed)}: {error!r:.200} in {place}", flush=True)
            if time.process_time() > seconds:
                break
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(dict(outcomes))
    sys.exit("fault" in outcomes)
