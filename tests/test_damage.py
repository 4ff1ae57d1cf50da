"""A damaged file stops the run, or with --on-error skip costs no more than it must, and is on the record."""

import bz2
import errno
import gzip
import io
import json
import lzma
import random
import zlib
from itertools import accumulate, pairwise
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from helpers import CONTRACTS, POOL, cli, lines_in, mix, records_in, run, table_in, write
from hypothesis import given, settings
from hypothesis import strategies as st
from storing import read, read_bytes, store, table_bytes

import dsir
from dsir import DsirError
from dsir.io import FORMATS, FormatSpec
from dsir.io.formats.base import SimpleFormat
from dsir.io.records import BadRecord
from dsir.io.unpack import Unpacker

LINES = lines_in(POOL)[:400]
RECORDS = records_in(POOL)[:400]
TEXTS = [record["text"] for record in RECORDS]
PACKERS = {
    "gz": gzip.compress,
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


def test_a_cut_archive_gives_every_whole_line_before_the_cut(tmp_path, tiny_units):
    packed = gzip.compress(b"".join(LINES))
    for cut in (5, 3_000, len(packed) // 2, len(packed) - 3):
        whole = zlib.decompressobj(31).decompress(packed[:cut]).count(b"\n")
        texts, _, skipped = read_bytes(tmp_path, "a.jsonl.gz", packed[:cut], on_error="skip")
        assert whole <= len(texts) <= whole + 1
        assert (texts, skipped.count, skipped.damaged[0]["line"]) == (TEXTS[: len(texts)], 1, len(texts) + 1)
        with pytest.raises(DsirError, match=f"a.jsonl.gz, line ({whole}|{whole + 1}): the file is damaged"):
            read(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize("junk", [b"x", b"\n", b"junk" * 9, b"<html>" * 30_000], ids=len)
@pytest.mark.parametrize("suffix", PACKERS)
def test_junk_after_an_archive_is_noticed_and_costs_no_row(tmp_path, suffix, junk):
    data = PACKERS[suffix](b"".join(LINES[:50])) + junk
    texts, _, skipped = read_bytes(tmp_path, f"a.jsonl.{suffix}", data, on_error="skip")
    assert (texts, [entry["line"] for entry in skipped.damaged]) == (TEXTS[:50], [51])
    with pytest.raises(DsirError, match=r"line 51: .*more after the end"):
        read(tmp_path / f"a.jsonl.{suffix}")


def with_wrong_checksum(suffix, data):
    """A stream that unpacks to its end, and only then fails."""
    packed = bytearray(PACKERS[suffix](data))
    index_bytes = 4 * (int.from_bytes(packed[-8:-4], "little") + 1)
    packed[{"gz": -8, "zst": -1, "bz2": -2, "xz": -13 - index_bytes}[suffix]] ^= 1
    return bytes(packed)


@pytest.mark.parametrize("sound", [0, 50])
@pytest.mark.parametrize("suffix", PACKERS)
def test_no_row_of_a_stream_whose_checksum_fails_is_kept(tmp_path, tiny_units, suffix, sound):
    before = PACKERS[suffix](b"".join(LINES[:sound])) if sound else b""
    data = before + with_wrong_checksum(suffix, b"".join(LINES[50:]) * 3) + PACKERS[suffix](LINES[0])
    texts, _, skipped = read_bytes(tmp_path, f"a.jsonl.{suffix}", data, on_error="skip")
    assert texts == TEXTS[:sound]
    assert [entry["line"] for entry in skipped.damaged] == [sound + 1]
    with pytest.raises(DsirError, match="the file is damaged"):
        read(tmp_path / f"a.jsonl.{suffix}")


@pytest.mark.parametrize("name", ["a.csv", "a.pretty.json", "a.txt"])
def test_a_failed_checksum_loses_its_rows_in_every_format(tmp_path, tiny_units, name):
    data = with_wrong_checksum("gz", store(tmp_path / name, RECORDS).read_bytes())
    texts, _, skipped = read_bytes(tmp_path, f"{name}.gz", data, on_error="skip")
    assert (texts, len(skipped.damaged)) == ([], 1)


class Words(SimpleFormat):
    def records(self):
        for word in self.opened.text().read().split():
            if word == "!":
                raise BadRecord("this is no word.", "Remove it")
            yield {"text": word}


@pytest.mark.parametrize(
    ("name", "data", "kept", "error"),
    [
        ("a.words", b"one caf\xe9 three", ["one", "three"], "record 2: .*UTF-8.*\n.*iconv"),
        ("a.words", b"one ! three", ["one"], "record 2: this is no word"),
        ("a.words.gz", gzip.compress(b"one two three", 0)[:-10], ["one", "two"], "record 3: .*cut short"),
        ("a.pdf", b"one ! three", ["one"], "record 2: this is no word"),
    ],
    ids=["not UTF-8", "malformed", "cut short", "a suffix that is otherwise refused"],
)
def test_a_simple_format_inherits_the_handling_of_bad_records(tmp_path, monkeypatch, name, data, kept, error):
    monkeypatch.setitem(FORMATS, "words", FormatSpec(".words .pdf", f"{__name__}:Words"))
    texts, _, skipped = read_bytes(tmp_path, name, data, on_error="skip")
    assert (texts, skipped.count) == (kept, 1)
    with pytest.raises(DsirError, match=error):
        read(tmp_path / name)


def test_altered_rows_steer_no_fit_and_reach_no_selection(tmp_path, tiny_units):
    sound = write(tmp_path / "pool/a.jsonl", b"".join(LINES[:200]))
    altered = gzip.compress(CONTRACTS.read_bytes() * 3, 0).replace(b"shall", b"SHALL", 1)
    (tmp_path / "pool/b.jsonl.gz").write_bytes(altered)
    run(tmp_path / "both", tmp_path / "pool", docs=30, on_error="skip")
    run(tmp_path / "alone", sound, docs=30)
    assert table_in(tmp_path / "both/index") == table_in(tmp_path / "alone/index")


def chunks_of(unpacker, size):
    buffer = memoryview(bytearray(size))
    while filled := unpacker.readinto(buffer):
        yield bytes(buffer[:filled])


@settings(max_examples=200)
@given(st.data(), st.booleans(), st.integers(1, 3_000))
def test_zstd_that_is_cut_anywhere_gives_its_whole_blocks_and_an_error(data, has_checksum, size):
    """The blocks are of each type: compressed, one repeated byte, and raw."""
    blocks = [b"".join(LINES)[:2_000], b"a" * 500, random.Random(0).randbytes(300), b"".join(LINES)[-900:]]
    compressor = zstandard.ZstdCompressor(write_checksum=has_checksum).compressobj()
    packed = [
        compressor.compress(block) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK) for block in blocks
    ]
    whole = b"".join(packed) + compressor.flush()
    ends = list(accumulate(map(len, packed)))
    cut = data.draw(st.sampled_from(ends) | st.integers(1, len(whole) - 1))
    chunks = []
    with pytest.raises(EOFError):
        chunks.extend(chunks_of(Unpacker(io.BytesIO(whole[:cut]), "zst"), size))
    assert b"".join(chunks) == b"".join(block for block, end in zip(blocks, ends, strict=True) if end <= cut)


@settings(max_examples=60)
@given(
    st.sampled_from(list(PACKERS)),
    st.lists(st.integers(0, 6_000), max_size=4),
    st.integers(0, 3),
    st.integers(1, 300),
    st.integers(1, 3_000),
)
def test_streams_read_as_one_wherever_they_and_the_reads_end(suffix, cuts, padding, read_size, size):
    whole = b"".join(LINES)[:6_000]
    pieces = [whole[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    zeros = bytes(4 * padding * (suffix in ("gz", "xz")))
    streams = [PACKERS[suffix](piece) for piece in pieces]
    if suffix == "gz":  # with an extra field and a name, as bgzip and gzip write them
        streams[1:] = [b"\x1f\x8b\x08\x0c" + bytes(6) + b"\2\0abname\0" + data[10:] for data in streams[1:]]
    with patch("dsir.io.unpack._READ_BYTES", read_size):
        unpacker = Unpacker(io.BytesIO(zeros.join(streams) + zeros), suffix)
        assert b"".join(chunks_of(unpacker, size)) == whole
    assert unpacker.verified == len(whole)


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_with_a_damaged_head_is_not_taken_for_text(tmp_path, suffix):
    with pytest.raises(DsirError, match="line 1: the file is damaged"):
        read_bytes(tmp_path, f"a.jsonl.{suffix}", b"?" + PACKERS[suffix](b"".join(LINES))[1:])


def test_frames_long_windows_and_padding_are_no_damage(tmp_path):
    long = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=31))
    first = long.compressobj()
    skippable = b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0"  # as pzstd begins
    data = skippable + first.compress(LINES[0]) + first.flush() + skippable + zstandard.compress(LINES[1])
    assert read_bytes(tmp_path, "a.jsonl.zst", data)[0] == TEXTS[:2]
    assert read_bytes(tmp_path, "a.jsonl.gz", gzip.compress(LINES[0]) + bytes(600_000))[0] == TEXTS[:1]


@pytest.mark.parametrize(
    "name",
    ["a.jsonl.zst", "a.csv.gz", "a.pretty.json.gz", "a.array.json", "a.parquet", "a.arrow", "a.feather"],
)
def test_no_cut_or_appended_file_passes_for_whole(tmp_path, tiny_units, name):
    whole = store(tmp_path / name, RECORDS[:60]).read_bytes()
    rng = random.Random(0)
    cuts = [whole[: rng.randrange(1, len(whole))] for _ in range(8)]
    for data in (*cuts, whole + b"junk", b"<html><h1>503 Slow Down</h1></html>"):
        with pytest.raises(DsirError, match=rf"{name}, (line|row) \d+: .*\n.*--on-error skip"):
            read_bytes(tmp_path, name, data)
        texts, _, skipped = read(tmp_path / name, on_error="skip")
        assert (texts, skipped.count) == (TEXTS[: len(texts)], 1)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_changed_bytes_in_a_table_give_rows_or_a_message(tmp_path, kind):
    rows = [{"text": f"row {k}", "meta": {"tags": ["a"] * (k % 3)}} for k in range(20)]
    whole = table_bytes(pa.Table.from_pylist(rows), kind, 8)
    rng = random.Random(0)
    refused = 0
    for _ in range(150):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            read_bytes(tmp_path, f"a.{kind}", data)
        except DsirError:
            refused += 1
    assert refused > 30


def with_rows_251_to_300_damaged(path, column):
    write(path, table_bytes(pa.Table.from_pylist(RECORDS), "parquet", write_page_checksum=True))
    chunk = pq.read_metadata(path).row_group(5).column(column)
    data = bytearray(path.read_bytes())
    data[(chunk.dictionary_page_offset + chunk.data_page_offset) // 2] ^= 1
    return write(path, bytes(data))


def test_a_blend_counts_damage_beside_the_text(tmp_path):
    path = with_rows_251_to_300_damaged(tmp_path / "a.parquet", 0)
    weights = write(tmp_path / "w.json", [{"a": 1}])
    result = dsir.blend(path, weights=weights, tokens=9000, out=tmp_path / "out", on_error="skip", quiet=True)
    assert [(entry["line"], entry["records"]) for entry in result.manifest["damaged"]] == [(251, 50)]


def test_a_damaged_row_group_costs_its_own_rows_alone(tmp_path, tiny_units, model):
    path = with_rows_251_to_300_damaged(tmp_path / "a.parquet", 1)
    with pytest.raises(DsirError, match=r"a\.parquet, row 251: the file is damaged"):
        run(tmp_path / "out", path, model=model, docs=350, dedupe=False)
    manifest = run(tmp_path / "out", path, model=model, docs=350, on_error="skip", dedupe=False).manifest
    assert table_in(tmp_path / "out/data") == RECORDS[:250] + RECORDS[300:]
    assert [(entry["line"], entry["records"]) for entry in manifest["damaged"]] == [(251, 50)]


@pytest.fixture
def broken(tmp_path):
    """A pool of 130 good rows."""
    write(tmp_path / "pool/a.jsonl", b"".join([*LINES[:50], b"oops\n", *LINES[50:100]]))
    frames = zstandard.compress(b"".join(LINES[100:130])) + zstandard.compress(LINES[130])[:-5]
    (tmp_path / "pool/b.jsonl.zst").write_bytes(frames)
    write(tmp_path / "pool/c.parquet", b"<html>")
    return tmp_path / "pool"


def files_and_lines(manifest, key="skipped_lines"):
    return [(entry["path"].rpartition("/")[2], entry["line"]) for entry in manifest[key]]


LOST = [("a.jsonl", 51), ("b.jsonl.zst", 31), ("c.parquet", 1)]


def test_every_loss_is_in_the_manifest_and_the_summary(tmp_path, tiny_units, broken):
    flags = (
        "--docs",
        130,
        "--no-dedupe",
        "--no-decontaminate",
        "--on-error",
        "skip",
        "--out",
        tmp_path / "out",
    )
    result = cli("select", broken, "--target", broken, *flags)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert lines_in(tmp_path / "out/data") == LINES[:130]
    assert files_and_lines(manifest) == files_and_lines(manifest["targets"][0]) == LOST
    assert (manifest["documents"]["skipped"], files_and_lines(manifest, "damaged")) == (3, LOST[1:])
    assert "3 bad and skipped, what could not be read of 2 damaged files" in result.stdout
    assert "less 3 bad and skipped" in result.stdout


def test_the_other_commands_list_their_losses_too(tmp_path, tiny_units, model, broken):
    options = {"on_error": "skip", "quiet": True}
    weights = write(tmp_path / "w.json", [{"a": 1, "b": 1}])
    results = [
        dsir.score(broken, model=model, out=tmp_path / "scores", **options),
        dsir.report(broken, pool=POOL, target=CONTRACTS, out=tmp_path / "report", **options),
        mix(tmp_path / "mix", broken, pin={"c": 0}, on_error="skip", steps=1, repeats=1),
        dsir.blend(broken, weights=weights, tokens=9000, out=tmp_path / "blend", **options),
    ]
    assert [files_and_lines(result.manifest) for result in results] == [LOST] * 4


def test_a_failing_disk_is_not_skipped_as_damage(tmp_path, monkeypatch):
    class Failing(io.BufferedReader):
        def read(self, *_):
            raise OSError(errno.EIO, "Input/output error")

    path = store(tmp_path / "a.jsonl.bz2", RECORDS[:2])
    monkeypatch.setattr("dsir.io.files.File.open", lambda file, *_: Failing(io.FileIO(file.path)))
    with pytest.raises(OSError, match=r"a\.jsonl\.bz2"):
        read(path, on_error="skip")


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", b'"'), ("a.json", b'["'), ("a.csv", b"text\n"), ("a.csv", b'text\n"\n'), ("a.txt", b"")],
)
def test_an_endless_row_is_refused_without_reading_it_all(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr("dsir.io.stream.LONGEST_ROW", 1 << 21)
    path = tmp_path / f"{name}.zst"
    path.write_bytes(zstandard.compress(start) + zstandard.compress(b"a" * (1 << 24)) * 10_000)  # 168 GB
    with pytest.raises(DsirError, match="longer than the limit of 2 MB"):
        read(path)
