"""Neither Ctrl-C nor the death of a forked process leaves a lock held. A fault here is a run that never ends.

So each test runs in a process of its own, which prints its threads' stacks and exits if it hangs.
"""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsir.runtime.executor import Threads

PRELUDE = """
import faulthandler, io, itertools, os, signal, sys, time, types
from dsir.runtime.executor import Threads, in_order

faulthandler.dump_traceback_later(60, exit=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.stderr = io.StringIO()
sys.excepthook = lambda _, error, __: print(repr(error))

def task(item, progress):
    time.sleep(0.0002)
    return item.size

def run_pass(quiet=False):
    with Threads(2, quiet) as threads:
        return in_order(threads.map(task, [types.SimpleNamespace(size=k) for k in range(5)], "Pass"))

def call_each():
    with Threads(2) as threads:
        return threads.call_each(lambda k: task(types.SimpleNamespace(size=k), None), range(5))
"""

KILLED_WHILE_DRAWING = """
run_pass()
if not os.fork():
    sys.stderr = types.SimpleNamespace(
        write=lambda _: os.kill(os.getpid(), signal.SIGKILL), flush=lambda: None, isatty=lambda: False
    )
    run_pass()
print(os.waitstatus_to_exitcode(os.wait()[1]), run_pass(quiet=True), run_pass())
"""

# Python handles a signal when a function begins, and when a built-in one has returned.
INTERRUPTED_AT_EACH_STEP = """
from concurrent.futures import ThreadPoolExecutor

job = globals()[sys.argv[1]]
job()
interrupted = 0
for step in itertools.count():
    steps = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and next(steps) == step:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(interrupt)
        job()
        sys.setprofile(None)
    except KeyboardInterrupt:
        interrupted += 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with ThreadPoolExecutor(1) as other:  # for which a lock that this thread kept is closed
        assert other.submit(job).result() == [0, 1, 2, 3, 4]
    if next(steps) <= step:
        break
print(interrupted, step)
"""


def printed_by(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_forked_run_that_is_killed_while_it_draws_a_bar_holds_up_no_other_run():
    assert printed_by(KILLED_WHILE_DRAWING) == "-9 [0, 1, 2, 3, 4] [0, 1, 2, 3, 4]\n"


@pytest.mark.parametrize("job", ["run_pass", "call_each"])
def test_ctrl_c_at_any_step_ends_the_run_and_leaves_the_next_one_whole(job):
    interrupted, steps = map(int, printed_by(INTERRUPTED_AT_EACH_STEP, job).split())
    # Python drops an interrupt that arrives in a destructor.
    assert interrupted > 0.9 * steps > 100


@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_programs_own_way_with_ctrl_c_is_kept(monkeypatch, is_ignored):
    handled = []
    handler = signal.SIG_IGN if is_ignored else lambda number, _: handled.append(number)
    submit = ThreadPoolExecutor.submit

    def submit_interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return submit(*arguments)

    monkeypatch.setattr(ThreadPoolExecutor, "submit", submit_interrupted)
    before = signal.signal(signal.SIGINT, handler)
    try:
        with Threads(2) as threads:
            assert threads.call_each(abs, [-1]) == [1]
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert handled == ([] if is_ignored else [signal.SIGINT])
