"""Locks on file systems whose `flock` is missing or binds one machine only. Holders are real processes."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from helpers import POOL, snapshot, write

import dsir
from dsir import DsirError
from dsir.compat.cache import Cache
from dsir.runtime import locks, resources
from dsir.runtime.locks import LEASE_SUFFIX, LOCK, lock_folder
from dsir.runtime.output_folder import OutputFolder

# Takes a folder on the named host, and tries to write to it when it gets a line of input.
HOLDER = """
import errno, fcntl, pathlib, socket, sys

def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")

fcntl.flock = flock
socket.gethostname = lambda: sys.argv[2]

from dsir import DsirError
from dsir.runtime import atomic, locks

locks.BEAT_SECONDS = 0.02
folder = pathlib.Path(sys.argv[1])
lock = locks.lock_folder(folder)
print("held", flush=True)
input()
try:
    atomic.write_json(folder / "late.json", {})
except DsirError as error:
    print(error)
"""
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="looks processes up in /proc")


def break_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture(autouse=True)
def no_flock(monkeypatch):
    """On the host "here". No lease expires within a test, unless it asks for `quick_expiry`."""
    break_flock(monkeypatch, errno.ENOSYS)
    monkeypatch.setattr("socket.gethostname", lambda: "here")
    monkeypatch.setattr(locks, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 60)


@pytest.fixture
def quick_expiry(no_flock, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.1)


@contextmanager
def holder(folder, host):
    command = [sys.executable, "-c", HOLDER, folder, host]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "held\n"
            yield process
        finally:
            process.kill()


def suspend(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def can_lock(folder):
    try:
        lock_folder(folder).close()
    except DsirError:
        return False
    return True


def test_another_nodes_run_keeps_the_folder_until_it_is_killed(tmp_path, model, monkeypatch):
    def score(out):
        dsir.score(POOL, model=model, out=tmp_path / out, quiet=True)
        return snapshot(tmp_path / out)

    with holder(tmp_path / "out", "elsewhere"), pytest.raises(DsirError, match="Another run is writing"):
        score("out")
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.1)
    assert score("out") == score("unbroken")


@needs_proc
def test_on_one_machine_a_suspended_run_keeps_the_folder_and_a_killed_one_needs_no_wait(
    tmp_path, quick_expiry, caplog
):
    caplog.set_level("INFO", "dsir")
    with holder(tmp_path, "here") as process:
        suspend(process)
        assert not can_lock(tmp_path)
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its parent has yet to collect it
        assert can_lock(tmp_path)
    assert "Waiting" not in caplog.text


def test_a_run_that_was_suspended_through_a_takeover_writes_nothing(tmp_path, quick_expiry):
    with holder(tmp_path, "elsewhere") as process:
        suspend(process)
        assert can_lock(tmp_path)
        process.send_signal(signal.SIGCONT)
        assert "Another run has taken over" in process.communicate("\n")[0]
    assert sorted(os.listdir(tmp_path)) == [LOCK, LOCK + LEASE_SUFFIX]


def test_a_run_that_lost_its_lease_leaves_the_next_runs_files_alone(tmp_path):
    run = {"command": "select", "settings": {}, "inputs": {}}
    with ExitStack() as stack:
        stack.enter_context(pytest.raises(DsirError, match="taken over"))
        folder = stack.enter_context(OutputFolder(tmp_path, tmp_path / ".work", run, False))
        write(tmp_path / (LOCK + LEASE_SUFFIX) / "2", b"")
        write(tmp_path / "manifest.json", b"the next run's")
        before = snapshot(tmp_path)
        folder.begin([])
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("claim", [b"", b'{"released": fa', b"[1]"])
def test_of_runs_that_find_a_dead_claim_together_one_gets_the_folder(tmp_path, monkeypatch, claim):
    write(tmp_path / (LOCK + LEASE_SUFFIX) / "7", claim)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.1)
    all_have_waited = threading.Barrier(6, timeout=60)
    is_free = locks.DiskLease._is_free

    def wait_for_the_others(lease, number):
        free = is_free(lease, number)
        all_have_waited.wait()
        return free

    def try_to_lock(folder):
        try:
            return lock_folder(folder)
        except DsirError:
            return None

    monkeypatch.setattr(locks.DiskLease, "_is_free", wait_for_the_others)
    with ThreadPoolExecutor(6) as threads:
        (winner,) = filter(None, threads.map(try_to_lock, [tmp_path] * 6))
    winner.close()
    assert os.listdir(tmp_path / (LOCK + LEASE_SUFFIX)) == ["8"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_each_way_of_refusing_flock_gets_a_lease(tmp_path, monkeypatch, code):
    break_flock(monkeypatch, code)
    write(tmp_path / LOCK, b"4242\nelsewhere\n")  # as filelock's fallback leaves it after a kill
    with lock_folder(tmp_path):
        assert not can_lock(tmp_path)
    assert can_lock(tmp_path)


@pytest.mark.parametrize(("kind", "leased"), [("nfs4", True), ("fuse.sshfs", True), ("xfs", False)])
def test_a_shared_file_system_gets_a_lease_even_if_flock_succeeds(tmp_path, monkeypatch, kind, leased):
    table = (
        f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:40 / {tmp_path.resolve()} rw - {kind} server:/data rw\n"
    )
    monkeypatch.setattr(
        resources, "PROCESS_FOLDER", write(tmp_path / "proc/mountinfo", table.encode()).parent
    )
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as it is seen from a second machine
    with lock_folder(tmp_path / "out"):
        assert (tmp_path / "out" / (LOCK + LEASE_SUFFIX)).exists() == leased
        if leased:
            assert not can_lock(tmp_path / "out")


def test_scripts_take_turns_at_a_cache_after_another_nodes_script_died(tmp_path, quick_expiry, monkeypatch):
    cache = Cache(tmp_path / "weights", tmp_path / "metadata")
    write(tmp_path / ".weights.lock.lease/1", b'{"released": false, "machine": "elsewhere"}')
    events = []
    was_refused = threading.Event()
    acquire = locks.DiskLease.acquire

    def note_refusal(lease):
        acquired = acquire(lease)
        if not acquired:
            was_refused.set()
        return acquired

    def second_script():
        with cache.lock:
            events.append("second")

    monkeypatch.setattr(locks.DiskLease, "acquire", note_refusal)
    with ThreadPoolExecutor(1) as thread, cache.lock, cache.lock:
        monkeypatch.setattr(locks, "LEASE_SECONDS", 60)
        thread.submit(second_script)
        assert was_refused.wait(60)
        events.append("first")
    assert events == ["first", "second"]
