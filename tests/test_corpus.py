"""Finding files, cutting them into shards, and reading every line once."""

import gzip
import os
from contextlib import contextmanager
from itertools import pairwise, takewhile

import numpy as np
import pytest
import zstandard
from helpers import PACKERS, write
from hypothesis import given, settings
from hypothesis import strategies as st

from dsir import DsirError
from dsir.io import paths, shards
from dsir.io.decompress import OpenFile
from dsir.io.files import File
from dsir.io.shards import Span
from dsir.io.stream import Gap, Stream, read_ranges

LINES = st.lists(st.integers(0, 40), max_size=25).map(
    lambda sizes: [b"%c" % (65 + k) * n for k, n in enumerate(sizes)]
)


@contextmanager
def opened(file):
    with OpenFile(Span(file)) as stored:
        yield Stream(stored)


def read(stream, start, stop):
    blocks = stream.blocks(start, stop)
    return b"".join(b"?\n" if isinstance(block, Gap) else bytes(block.data[: block.size]) for block in blocks)


@pytest.fixture
def tiny_blocks(monkeypatch):
    monkeypatch.setattr("dsir.io.stream.BLOCK_BYTES", 32)
    monkeypatch.setattr("dsir.io.stream._SHORT_GAP", 12)


@pytest.mark.parametrize("suffix", PACKERS)
@settings(max_examples=80)
@given(lines=LINES, cuts=st.sets(st.integers(1, 600), max_size=8), ending=st.sampled_from([b"", b"\n"]))
def test_a_range_holds_the_lines_that_begin_in_it(tmp_path, tiny_blocks, suffix, lines, cuts, ending):
    data = b"\n".join(lines) + ending
    file = File.at(str(write(tmp_path / f"a.jsonl{suffix}", data)))
    whole = data.splitlines(keepends=True)
    starts = np.cumsum([0, *map(len, whole)])
    ranges = list(pairwise([0, *sorted(cuts), None]))
    with opened(file) as shared:
        for k, (start, stop) in enumerate(ranges):
            inside = [line for at, line in zip(starts, whole, strict=False) if start <= at < (stop or np.inf)]
            wanted = b"".join(line.rstrip(b"\n") + b"\n" for line in inside)
            with opened(file) as fresh:
                assert read(fresh, start, stop) == wanted
            if k % 3:
                assert read(shared, start, stop) == wanted


@pytest.mark.parametrize("suffix", PACKERS)
@settings(max_examples=80)
@given(lines=LINES, picks=st.sets(st.integers(0, 24)))
def test_known_lines_are_fetched_exactly(tmp_path, tiny_blocks, suffix, lines, picks):
    lines = [*lines, b"no final newline"]
    file = File.at(str(write(tmp_path / f"a.jsonl{suffix}", b"\n".join(lines))))
    sizes = np.array([len(line) + 1 for line in lines])
    picks = sorted({pick % len(lines) for pick in picks} or {0})
    with opened(file) as stream:
        fetched = b"".join(
            batch.joined for _, batch in stream.lines((np.cumsum(sizes) - sizes)[picks], sizes[picks])
        )
    assert fetched == b"".join(lines[pick] + b"\n" for pick in picks)


@settings(max_examples=80)
@given(ranges=st.lists(st.tuples(st.integers(0, 260), st.integers(1, 30)), max_size=8))
def test_byte_ranges_are_read_up_to_the_first_that_the_file_lacks(tmp_path, ranges):
    data = bytes(range(256))
    starts, sizes = np.array(ranges, np.int64).reshape(-1, 2).T.copy()
    bounds = np.append(0, np.cumsum(sizes))
    out = np.zeros(sizes.sum(), np.uint8)
    present = list(takewhile(lambda pair: sum(pair) <= len(data), ranges))
    with open(write(tmp_path / "a.jsonl", data), "rb") as file:
        assert read_ranges(file.fileno(), starts, bounds, out) == len(present)
        with pytest.raises(ValueError, match="outside the buffer"):
            read_ranges(file.fileno(), starts, bounds + 1, out)
    assert out[: bounds[len(present)]].tobytes() == b"".join(data[at : at + size] for at, size in present)


def test_lines_are_fetched_as_usual_after_a_read_that_was_cut_short(tmp_path, tiny_blocks, monkeypatch):
    def only_one(descriptor, starts, bounds, out):
        return read_ranges(descriptor, starts[:1], bounds[:2], out)

    monkeypatch.setattr("dsir.io.stream.read_ranges", only_one)
    file = File.at(str(write(tmp_path / "a.jsonl", b"".join(b"%03d\n" % k for k in range(100)))))
    with opened(file) as stream:
        ((_, lines),) = stream.lines(np.arange(40, 400, 80), np.full(5, 4))
    assert bytes(lines.joined) == b"010\n030\n050\n070\n090\n"


@pytest.mark.parametrize(
    ("name", "pack"), [("a.JSONL.GZ", gzip.compress), ("a.jsonl.zstd", zstandard.compress)]
)
def test_joined_archives_are_read_to_the_end(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(b"one\ntw") + pack(b"o\nthree\n"))
    with opened(*paths.find([str(tmp_path)]).files) as stream:
        assert read(stream, 0, None) == b"one\ntwo\nthree\n"


@pytest.mark.parametrize("suffix", ["", ".zst"])
@settings(max_examples=80)
@given(lines=LINES, ending=st.sampled_from([b"", b"\n"]), limit=st.integers(32, 40))
def test_just_the_lines_over_the_limit_are_gaps(
    tmp_path, tiny_blocks, monkeypatch, suffix, lines, ending, limit
):
    monkeypatch.setattr("dsir.io.stream.LONGEST_ROW", limit)
    monkeypatch.setattr("dsir.io.stream.BLOCK_BYTES", 8)  # so that no block is over the limit
    data = b"\n".join(lines) + ending
    with opened(File.at(str(write(tmp_path / f"a.jsonl{suffix}", data)))) as stream:
        assert read(stream, 0, None).splitlines() == [
            b"?" if len(line) > limit else line for line in data.splitlines()
        ]


def test_a_file_that_changes_is_noticed(tmp_path):
    file = File.at(str(write(tmp_path / "a.jsonl", b"one\n")))
    with opened(file) as stream:
        write(tmp_path / "a.jsonl", b"one\ntwo\n")
        with pytest.raises(DsirError, match="changed during the run"):
            read(stream, 0, None)


@given(
    st.lists(st.tuples(st.sampled_from([0, 9, 200_000, 10**6, 10**9]), st.sampled_from(["a.jsonl", "a.gz"])))
)
def test_shards_cover_each_file_once_in_order(stored):
    files = [File(name, f"/{k}", f"/{k}", size, 0) for k, (size, name) in enumerate(stored)]
    plan = shards.plan_shards(files)
    spans = [span for shard in plan for span in shard.spans]
    assert (
        [span.file for span in spans if span.start == 0] == files == [s.file for s in spans if s.stop is None]
    )
    assert all(after.start == (before.stop or 0) for before, after in pairwise(spans))
    assert all(shard.size <= shards.SHARD_BYTES or shard.spans[0].file.compression for shard in plan)


def test_small_files_share_shards():
    files = [File("a.jsonl", f"/{k}", f"/{k}", 2_000, 0) for k in range(20_000)]
    assert len(shards.plan_shards(files)) == 10


def test_folders_and_patterns_give_sorted_shards_and_note_the_rest(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    wanted = ["p/a/x.jsonl", "p/a/y.json.gz", "p/a-b/x.jsonl", "p/b.ndjson", "p/c.00.zst"]
    for name in [
        *wanted,
        "p/README.md",
        "p/manifest.json",
        "p/old.tar.gz",
        "p/.hidden.jsonl",
        "p/.git/x.jsonl",
    ]:
        write(tmp_path / name, b"")
    os.symlink("..", "p/a/loop")

    def names(*given):
        return [file.name for file in paths.find(given).files]

    assert names("p") == wanted
    assert "p/README.md, p/manifest.json, p/old.tar.gz" in caplog.text
    assert names("p/*/x.jsonl") == ["p/a/x.jsonl", "p/a-b/x.jsonl"]
    assert names("p/b.ndjson", "p/a-b", "./p/b.ndjson") == ["p/b.ndjson", "p/a-b/x.jsonl"]
    assert "more than once" in caplog.text


def test_a_name_with_brackets_is_a_name_first(tmp_path):
    path = write(tmp_path / "a[1].jsonl", b"")
    write(tmp_path / "a1.jsonl", b"")
    assert [file.name for file in paths.find([str(path)]).files] == [str(path)]
