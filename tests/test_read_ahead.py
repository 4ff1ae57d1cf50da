"""What is fetched of a remote object, and on which thread. The store is a stand-in that lists requests."""

import math
import os
import threading
import tracemalloc
from io import BufferedReader, BytesIO
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsir import DsirError
from dsir.runtime.executor import Threads
from dsir.stores import ranges
from dsir.stores.client import STOPPED, RemoteFile
from dsir.stores.url import Url

KB = 1 << 10
MB = 1 << 20
PATIENCE = 60  # seconds, after which a test that would hang fails


class Request(NamedTuple):
    start: int
    stop: int
    in_background: bool


class Store:
    """An fsspec file system with one object. `on_request` may wait, or raise an error."""

    def __init__(self, data):
        self.data = data
        self.version = "1"
        self.requests = []
        self.on_request = lambda _: None

    def info(self, _path):
        return {"size": len(self.data), "ETag": self.version}

    def open(self, *_, **__):
        return StoredFile(self)

    @property
    def fetched(self):
        return sum(request.stop - request.start for request in self.requests)

    @property
    def fetched_twice(self):
        return any(first.stop > second.start for first, second in pairwise(sorted(self.requests)))


class StoredFile:
    def __init__(self, store):
        self._store = store
        self._version = store.version

    def seek(self, position):
        self._position = position

    def read(self, size):
        request = Request(self._position, self._position + size, threading.current_thread() in helpers())
        self._store.requests.append(request)
        self._store.on_request(request)
        if self._store.version != self._version:
            raise OSError("the ETag differs")
        return self._store.data[request.start : request.stop]


def helpers():
    return [thread for thread in threading.enumerate() if thread.name == "dsir-read-ahead"]


def remote(**options):
    return BufferedReader(RemoteFile("store://object", "object", **options))


def read_in_pieces(file, size, piece=128 * KB):
    return b"".join(file.read(min(piece, size - done)) for done in range(0, size, piece))


@pytest.fixture(scope="module")
def data():
    return np.arange(100 * MB // 8).tobytes()


@pytest.fixture(scope="module")
def table():
    widths = {"id": 10, "text": 4_000, "url": 100, "html": 3_000, "links": 1_000}
    return pa.table({name: [bytes(width)] * 6_000 for name, width in widths.items()})


@pytest.fixture
def store(data, monkeypatch):
    store = Store(data)
    monkeypatch.setattr("dsir.stores.client.resolve_url", lambda _: (store, "object"))
    monkeypatch.setattr("tenacity.wait_random_exponential.__call__", lambda *_: 0.001)
    yield store
    assert not helpers()


def test_an_object_that_is_read_through_is_fetched_once_and_mostly_in_the_background(store):
    with remote() as file:
        assert read_in_pieces(file, len(store.data)) == store.data
    assert store.fetched == len(store.data)
    assert sum(stop - start for start, stop, in_background in store.requests if in_background) > 90 * MB
    assert len(store.requests) < 50


def test_a_part_that_is_known_to_be_read_whole_takes_few_requests(store):
    with remote(whole_from=10 * MB, stop=34 * MB) as file:
        file.read(10)
        file.seek(10 * MB)
        assert read_in_pieces(file, 24 * MB) == store.data[10 * MB : 34 * MB]
    assert [request.in_background for request in store.requests] == [False, False, True, True]
    assert store.fetched < 24 * MB + 100 * KB


def test_a_work_file_is_fetched_whole_only_if_it_is_read_from_its_start(store):
    with Url("store://object").open("rb") as file:
        file.seek(-16, os.SEEK_END)
        file.read(16)
        file.seek(0)
        file.read(100 * KB)
    assert store.fetched < 200 * KB
    store.requests.clear()
    with Url("store://object").open("rb") as file:
        read_in_pieces(file, len(store.data))
    assert len(store.requests) == math.ceil(len(store.data) / ranges.MAX_RANGE)


@pytest.mark.parametrize("size", [300 * KB, 700 * KB, 2 * MB, 7 * MB, 11 * MB, 30 * MB, 70 * MB])
def test_a_head_costs_at_most_a_quarter_more_than_its_size(store, size):
    with remote() as file:
        read_in_pieces(file, size)
    assert store.fetched <= 1.25 * size


def test_scattered_windows_cost_a_request_each_and_little_more_than_their_size(store):
    starts = range(0, len(store.data), MB)
    with remote() as file:
        for start in starts:
            file.seek(start)
            read_in_pieces(file, 68 * KB, 4 * KB)
    assert len(store.requests) == len(starts)
    assert store.fetched <= 1.25 * 68 * KB * len(starts)


def test_rows_that_lie_close_together_do_not_cost_a_request_each(store):
    with remote() as file:
        for start in range(0, len(store.data), 50 * KB):
            file.seek(start)
            assert file.read(KB) == store.data[start : start + KB]
    assert len(store.requests) < 60


def test_little_is_fetched_past_the_stop(store):
    with remote(stop=60 * MB) as file:
        read_in_pieces(file, 60 * MB + 10)
    assert store.fetched < 60 * MB + 100 * KB


@pytest.mark.parametrize("group_rows", [300, 2_000, 6_000])
@pytest.mark.parametrize("columns", [None, ["text"], ["id", "text", "html"]])
def test_no_byte_of_a_parquet_file_is_fetched_twice(store, table, group_rows, columns):
    stored = BytesIO()
    pq.write_table(table, stored, group_rows, compression="none", use_dictionary=False, write_batch_size=50)
    store.data = stored.getvalue()
    with remote() as file:
        parquet = pq.ParquetFile(file, buffer_size=MB, pre_buffer=False)
        del store.requests[:]  # the footer's, which overlap the last row group
        read = pa.Table.from_batches(parquet.iter_batches(100, columns=columns, use_threads=False))
    assert read == table.select(columns or table.column_names)
    assert not store.fetched_twice
    assert store.fetched <= 1.25 * read.nbytes


@pytest.mark.parametrize("stretches", [1, 2, 5])
def test_memory_is_bounded_and_stretches_read_in_turn_share_it(store, stretches):
    length = len(store.data) // stretches
    buffer = bytearray(MB)
    tracemalloc.start()
    with remote() as file:
        for offset in range(0, length, MB):
            for origin in range(0, len(store.data), length):
                file.seek(origin + offset)
                file.readinto(buffer)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < ranges.MAX_KEPT_BYTES + MB
    assert store.fetched == len(store.data)


def test_reading_goes_on_during_a_request_and_closing_waits_for_it(store):
    began = threading.Event()
    may_end = threading.Event()
    ended = threading.Event()

    def hold(request):
        if request.in_background:
            began.set()
            assert may_end.wait(PATIENCE)
            ended.set()

    store.on_request = hold
    file = remote(whole_from=0)
    file.read(MB)
    assert began.wait(PATIENCE)
    assert file.read(MB) == store.data[MB : 2 * MB]
    assert not ended.is_set()
    (helper,) = helpers()
    join = helper.join
    helper.join = lambda: (may_end.set(), join())
    file.close()
    assert ended.is_set()
    assert not helper.is_alive()


def test_a_range_that_fails_in_the_background_is_retried_by_the_reader(store, caplog):
    failures = [ConnectionError("reset")] * 3

    def fail(request):
        if request.start == ranges.MAX_RANGE and failures:
            raise failures.pop()

    store.on_request = fail
    with Threads(1), remote(whole_from=0) as file:
        assert read_in_pieces(file, 20 * MB) == store.data[: 20 * MB]
    tries = [request.in_background for request in store.requests if request.start == ranges.MAX_RANGE]
    assert tries == [True, False, False, False]
    assert "Trying again" in caplog.text


def test_a_refusal_is_raised_only_when_its_range_is_read(store):
    def refuse(request):
        if request.start:
            raise PermissionError("denied")

    store.on_request = refuse
    with Threads(1), remote(whole_from=0) as file:
        read_in_pieces(file, ranges.MAX_RANGE)
        with pytest.raises(DsirError, match="object could not be fetched: denied"):
            file.read(1)
    assert len(store.requests) == 3


def test_a_change_that_the_background_meets_is_reported(store):
    def change(request):
        if request.in_background:
            store.version = "2"

    store.on_request = change
    with Threads(1), remote() as file, pytest.raises(DsirError, match="changed during the run"):
        read_in_pieces(file, 20 * MB)


def test_a_cancelled_run_fetches_nothing_ahead(store):
    with Threads(1), remote(whole_from=0) as file:
        STOPPED.get().set()
        file.read(MB)
    assert len(store.requests) == 1


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.none() | st.integers(0, 11_000), st.integers(0, 1_500)), max_size=40),
    st.none() | st.integers(0, 11_000),
    st.none() | st.integers(0, 11_000),
)
def test_any_reads_give_the_bytes_of_a_local_file(store, reads, stop, whole_from):
    store.data = store.data[:10_000]
    local = BytesIO(store.data)
    tiny = {"MAX_RANGE": 400, "MAX_KEPT_BYTES": 1600, "_MAX_KEPT_RANGES": 6, "_SHORT_GAP": 50}
    tiny |= {"_MIN_RANGE": 10, "_MIN_BACKGROUND_RANGE": 20}
    raw = RemoteFile("store://object", "object", stop=stop, whole_from=whole_from)
    with pytest.MonkeyPatch.context() as patch, BufferedReader(raw, 16) as file:
        for name, value in tiny.items():
            patch.setattr(ranges, name, value)
        for start, size in reads:
            if start is not None:
                assert file.seek(start) == local.seek(start)
            assert file.read(size) == local.read(size)
        assert file.read() == local.read()
