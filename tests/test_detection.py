"""A file is read as what it is, whatever its name; and one that dsir does not read is named."""

import gzip
import io
import json
import tarfile
import zipfile

import pyarrow as pa
import pytest
import zstandard
from helpers import POOL, records_in, run, table_in, write
from pyarrow import feather
from storing import read, read_bytes, store, table_bytes
from warcio.warcwriter import WARCWriter

from dsir import DsirError
from dsir.io.records import Reader
from dsir.io.sources import Source

RECORDS = [{"id": record["id"], "text": record["text"]} for record in records_in(POOL)[::4]]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def feather_1():
    file = io.BytesIO()
    feather.write_feather(pa.Table.from_pylist(RECORDS), file, version=1)
    return file.getvalue()


CONTENTS = {
    "lines": lambda: LINES,
    "CR": lambda: LINES.replace(b"\n", b"\r"),
    "array": lambda: json.dumps(RECORDS).encode(),
    "indented array": lambda: json.dumps(RECORDS, indent=2).encode(),
    "indented objects": lambda: "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "gzip": lambda: gzip.compress(LINES),
    "zstd of CR": lambda: zstandard.compress(LINES.replace(b"\n", b"\r")),
    "parquet": lambda: table_bytes(pa.Table.from_pylist(RECORDS), "parquet"),
    "arrow stream": lambda: table_bytes(pa.Table.from_pylist(RECORDS), "arrow"),
    "feather 1": feather_1,
}


@pytest.mark.filterwarnings("ignore:Feather V1")
@pytest.mark.parametrize("name", ["000000_0", "a.jsonl", "a.json", "a.jsonl.zst", "a.gz"])
@pytest.mark.parametrize("content", CONTENTS)
def test_the_content_decides_how_a_file_is_read(tmp_path, tiny_units, content, name):
    assert read_bytes(tmp_path, name, CONTENTS[content]())[1] == RECORDS


@pytest.mark.filterwarnings("ignore:Feather V1")
@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("lines", "a.zst"),
        ("CR", "a.jsonl"),
        ("array", "a.jsonl"),
        ("parquet", "0"),
        ("feather 1", "a.feather"),
    ],
)
def test_a_misnamed_file_gives_the_selection_of_a_clean_one(tmp_path, tiny_units, model, content, name):
    (tmp_path / name).write_bytes(CONTENTS[content]())
    clean = run(tmp_path / "clean", write(tmp_path / "clean.jsonl", LINES), model=model, docs=50).out
    out = run(tmp_path / "out", tmp_path / name, model=model, docs=50).out
    assert read(out)[1] == read(clean)[1]
    assert (out / "data/part-00000.parquet").exists() == (content == "parquet")


def test_cr_line_ends_are_found_after_a_long_first_row_and_a_bad_row_costs_only_itself(tmp_path):
    data = b'{"text": "%s"}\r{"text": oops}\r\r"bare"\r{"text": "last"}' % (b"a" * 200_000)
    texts, _, skipped = read_bytes(tmp_path, "a.jsonl", data, on_error="skip")
    assert texts == ["a" * 200_000, "bare", "last"]
    assert [entry["line"] for entry in skipped.listed] == [2]


@pytest.mark.parametrize(
    "first", [b"[INFO] started", b"[1, 2]", b'["a", "b"]', b'["a", "b"', b"[", b"{", b'{"text":\r1}']
)
def test_a_bad_first_line_does_not_change_the_format(tmp_path, first):
    _, records, skipped = read_bytes(tmp_path, "a.jsonl", first + b"\n" + LINES, on_error="skip")
    assert (records, skipped.count) == (RECORDS, 1)


@pytest.mark.parametrize(
    "text", ["PAR1 is a gene", "ORC’s lair", "BZh9 chess", "WARC/1.0\nis a format", "PK"]
)
def test_a_document_may_begin_like_a_signature(tmp_path, text):
    assert read_bytes(tmp_path, "a.txt", text.encode())[0] == [text]


def test_parquet_without_a_suffix_is_data_among_other_shards(tmp_path):
    write(tmp_path / "000000_0", table_bytes(pa.Table.from_pylist(RECORDS[:5]), "parquet"))
    store(tmp_path / "part-1.parquet", RECORDS[5:])
    write(tmp_path / "Makefile", b"all:")
    write(tmp_path / "part-1.parquet.1", (tmp_path / "part-1.parquet").read_bytes())  # as wget leaves it
    (tmp_path / "latest-1").symlink_to("gone")
    assert [file.format for file in Source.find(tmp_path, Reader()).files] == ["parquet"] * 2


def archive(kind):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as packed:
            packed.writestr("0.jsonl", LINES)
    else:
        with tarfile.open(fileobj=file, mode=f"w:{kind.removeprefix('tar')}") as packed:
            member = tarfile.TarInfo("0.jsonl")
            member.size = len(LINES)
            packed.addfile(member, io.BytesIO(LINES))
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "what"),
    [
        ("a.tar", archive("tar"), "a tar archive"),
        ("a.jsonl.gz", archive("targz"), "a tar archive"),
        ("a.zip", archive("zip"), "a zip archive"),
        ("a.csv", archive("zip"), "a zip archive"),
        ("download", archive("zip"), "a zip archive"),
        ("shard.00000.mds", b"\2\0\0\0\xff", "a Mosaic MDS shard"),
        ("shard.00000.mds.zstd", zstandard.compress(b"\2\0\0\0\xff"), "a Mosaic MDS shard"),
        ("a.jsonl.gz", gzip.compress(gzip.compress(LINES)), "a file that was compressed twice"),
        ("a.gz", gzip.compress(CONTENTS["parquet"]()), "Parquet inside a compressed file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_an_unread_file_is(tmp_path, tiny_units, name, data, what):
    with pytest.raises(DsirError, match=f"this is {what}"):
        read_bytes(tmp_path, name, data)
    texts, _, skipped = read(tmp_path / name, on_error="skip")
    assert (texts, skipped.count) == ([], 1)


def test_a_folder_of_mds_shards_is_named_as_such(tmp_path, model):
    write(tmp_path / "pool/index.json", b'{"shards": [{"format": "mds"}], "version": 2}')
    write(tmp_path / "pool/shard.00000.mds", b"\2\0\0\0\xff")
    with pytest.raises(DsirError, match="this is a Mosaic MDS shard"):
        run(tmp_path / "out", tmp_path / "pool", model=model, docs=1)


def test_a_stray_document_does_not_hide_a_wrong_field(tmp_path, model):
    write(tmp_path / "pool/a.json", b'[{"content": "words"}]')
    write(tmp_path / "pool/paper.pdf", b"%PDF-1.7")
    with pytest.raises(DsirError, match="Use --text-field content"):
        run(tmp_path / "out", tmp_path / "pool", model=model, docs=1)


PAGES = [record["text"] for record in RECORDS[:30]] + ["雨\r\n\r\nWARC/1.0\r\nWARC-Type: conversion\n\n"]


def wet(pages, kind="conversion", compress=False):
    file = io.BytesIO()
    writer = WARCWriter(file, gzip=compress)
    writer.write_record(writer.create_warcinfo_record("a.wet", {"software": "test"}))
    for k, page in enumerate(pages):
        headers = {"WARC-Date": f"2024-01-01T00:00:{k:02d}Z", "WARC-Identified-Content-Language": "eng"}
        body = io.BytesIO(page.encode())
        writer.write_record(
            writer.create_warc_record(f"http://example.org/{k}", kind, body, warc_headers_dict=headers)
        )
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.warc.wet", "a.warc.wet.gz", "00000"])
def test_a_wet_file_gives_each_page_with_its_url_and_date(tmp_path, tiny_units, model, name):
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool" / name).write_bytes(wet(PAGES, compress=name.endswith("gz")))
    out = run(tmp_path / "out", tmp_path / "pool", model=model, fraction=1, format="parquet").out
    assert [(row["text"], row["url"], row["date"], row["language"]) for row in table_in(out / "data")] == [
        (page, f"http://example.org/{k}", f"2024-01-01T00:00:{k:02d}Z", "eng") for k, page in enumerate(PAGES)
    ]


def test_a_wet_file_with_cr_line_ends_is_told_so(tmp_path):
    with pytest.raises(DsirError, match="its lines end in CR alone"):
        read_bytes(tmp_path, "a.wet", wet(PAGES).replace(b"\r\n", b"\r"))


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_an_edited_wet_file_may_understate_its_lengths(tmp_path, line_end):
    pages = ["雨が降る。\n風が吹く。", "Привет, мир", "plain\n\ntext"]
    data = wet(pages).replace(b"\r\n", b"\n")
    for page in pages:
        data = data.replace(b"Length: %d\n" % len(page.encode()), b"Length: %d\n" % len(page))
    assert read_bytes(tmp_path, "a.wet", data.replace(b"\n", line_end))[0] == pages


def test_no_damaged_wet_file_gives_a_wrong_page(tmp_path):
    whole = wet(PAGES[:3])
    last = whole.rindex(b"WARC/1.0")
    middle = whole.index(PAGES[1].encode())
    cuts = [(whole[:cut], 2) for cut in range(last + 1, len(whole) - 4, 7)]
    for data, sound in [
        *cuts,
        (whole[:middle] + whole[middle + 40 :], 1),
        (whole + b"<html>\n", 3),
        (whole.replace(b"\nWARC/1.0", b"\nW"), 0),
    ]:
        texts, _, skipped = read_bytes(tmp_path, "a.wet", data, on_error="skip")
        assert (texts, len(skipped.damaged)) == (PAGES[:sound], 1)


def test_a_warc_of_raw_pages_is_told_from_a_wet_file(tmp_path):
    with pytest.raises(
        DsirError, match=r"record 2: this WARC file has resource records.*\nUse the crawl's WET"
    ):
        read_bytes(tmp_path, "a.warc.wet.gz", wet(PAGES, "resource", True))
