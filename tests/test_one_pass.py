"""A selection reads its pool once, and its result depends neither on the spool nor on the files' order."""

import errno
import io
import shutil
from collections import Counter
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import noise_of, run, snapshot, table_in, texts_in, topic_text, write, write_texts
from hypothesis import given, settings
from hypothesis import strategies as st
from storing import store as store_records

import dsir
from dsir import DsirError
from dsir.batch import Batch
from dsir.io.files import File
from dsir.io.json_lines import LineRecords
from dsir.io.records import Reader
from dsir.pipeline import spool
from dsir.pipeline.fetch import RowFetcher
from dsir.pipeline.spool import Spool

RNG = np.random.default_rng(0)
TEXTS = [topic_text(RNG, topic, 60) for topic in RNG.choice(["law", "art", "sea", "sky"], 6_000)]
TARGET = dsir.Texts([topic_text(RNG, "law", 60) for _ in range(150)])


@pytest.fixture(autouse=True)
def a_large_pool(monkeypatch):
    """Shrink the limits, so that 2 MB are sampled as a large pool is."""
    for name, value in {
        "io.stream.BLOCK_BYTES": 30_000,
        "io.shards.SMALL_BYTES": 1_000,
        "io.reading.SEGMENT_BYTES": 200_000,
        "io.reading._PROBE_BYTES": 400_000,
        "io.unpack._READ_BYTES": 2_000,
        "io.unpack._HEADER_BYTES": 100,
        "io.decompress._FIRST_CHUNK_BYTES": 4_000,
        "io.sample_plan.WINDOW_BYTES": 2_000,
        "pipeline.sample.WHOLE_BYTES": 100_000,
        "pipeline.sample.SAMPLE_BYTES": 300_000,
        "pipeline.sample._SAMPLE_BYTES_PER_BUCKET": 0,
        "pipeline.provisional.WHOLE_BYTES": 0,
        "pipeline.provisional.SAMPLE_BYTES": 300_000,
        "pipeline.sorted_files.HEAD_BYTES": 30_000,
        "reporting.samples.SAMPLE_BYTES": 30_000,
        "scorers.base.ENOUGH_BYTES": 10_000,
    }.items():
        monkeypatch.setattr(f"dsir.{name}", value)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    out = tmp_path_factory.mktemp("model") / "model.npz"
    return dsir.fit(dsir.Texts(TEXTS), target=TARGET, out=out, quiet=True).out


@pytest.fixture
def read_again(monkeypatch):
    """The spans from which any row's text is read after scoring."""
    spans = []
    real = RowFetcher._read

    def read(self, shard, wanted):
        spans.append(shard.shard.spans)
        return real(self, shard, wanted)

    monkeypatch.setattr(RowFetcher, "_read", read)
    return spans


@pytest.fixture
def spooled_bytes(monkeypatch):
    sizes = []
    real = spool._write_block

    def write_block(file, rows, records):
        start = file.tell()
        real(file, rows, records)
        sizes.append(file.tell() - start)

    monkeypatch.setattr(spool, "_write_block", write_block)
    return sizes


def store(folder, suffix, texts=TEXTS, files=3):
    for k, rows in enumerate(np.array_split(np.arange(len(texts)), files)):
        path = folder / f"{k}.{suffix}"
        records = [{"id": row, "text": texts[row], "url": f"http://h{row % 5}.org"} for row in rows.tolist()]
        if suffix == "parquet":
            folder.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist(records), path, row_group_size=300)
        else:
            write(path, records)
    return folder


def without_a_spool(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))


@pytest.mark.parametrize("suffix", ["jsonl.gz", "parquet"])
def test_the_bytes_that_are_read_are_little_more_than_the_pool(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("dsir.io.sample_plan._MIN_PARQUET_WINDOWS", 3)
    monkeypatch.setattr("dsir.io.reading._PROBE_BYTES", 20_000)
    monkeypatch.setattr("dsir.pipeline.sample.SAMPLE_BYTES", 200_000)
    pool = store(tmp_path / "pool", suffix)
    sizes = []

    class Counted(io.FileIO):
        def readinto(self, buffer):
            sizes.append(super().readinto(buffer))
            return sizes[-1]

    real = File.open
    monkeypatch.setattr(
        File,
        "open",
        lambda file, *_: io.BufferedReader(Counted(file.path), 500) if file.copy is None else real(file),
    )
    run(tmp_path / "out", pool, target=TARGET, fraction=0.1, buckets=500)  # more would overfit the sample
    # Each time that a Parquet file is opened, Arrow reads its last 64 kB, which is much of these.
    footers = sum(size for size in sizes if 65_000 < size <= 65_536) if suffix == "parquet" else 0
    assert 0.9 < (sum(sizes) - footers) / sum(path.stat().st_size for path in pool.iterdir()) < 1.4


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("jsonl.zst", {"fraction": 0.1, "per": "group"}),
        ("jsonl.zst", {"min_score": 0.9}),
        ("parquet", {"docs": 150, "per": "group", "where": "id >= 2500"}),
    ],
    ids=str,
)
def test_a_column_is_spooled_by_each_groups_cutoff(tmp_path, read_again, spooled_bytes, suffix, options):
    rng = np.random.default_rng(0)
    rows = [
        {"id": k, "text": text, "group": k % 3, "score": rng.random() - k % 3} for k, text in enumerate(TEXTS)
    ]
    pool = tmp_path / "pool"
    for k in range(3):
        store_records(pool / f"{k}.{suffix}", rows[2_000 * k : 2_000 * (k + 1)])
    dsir.select(pool, score_field="score", out=tmp_path / "out", quiet=True, **options)
    assert not read_again
    assert sum(spooled_bytes) < sum(map(len, TEXTS)) / 2  # so small a sample needs wide margins


def test_a_fixed_cutoff_spools_the_rows_below_it_that_are_checked_for_copies(tmp_path, read_again):
    files = sorted(store(tmp_path / "pool", "jsonl.zst").iterdir())
    first = run(tmp_path / "first", files, target=TARGET, fraction=0.05, buckets=500)
    options = {"model": first.out / "model.npz", "min_score": first.manifest["budget"]["min_score"]}
    read_again.clear()
    for pool in (files[: len(files) // 2], files):
        run(tmp_path / "out", pool, update=True, **options)
    assert not read_again


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("jsonl.zst", {"fraction": 0.1}),
        ("jsonl.zst", {"docs": 20, "top_k": True}),
        ("jsonl.gz", {"tokens": 40_000, "compress": "gzip", "chunk": 25}),
        ("jsonl.gz", {"fraction": 0.6, "dedupe": False, "decontaminate": False, "format": "parquet"}),
        ("parquet", {"bytes": 200_000}),
        ("parquet", {"fraction": 0.1, "shuffle": True, "chunk": 25}),
    ],
    ids=str,
)
def test_the_spool_saves_reading_again_and_changes_no_byte(
    tmp_path, monkeypatch, model, read_again, suffix, options
):
    pool = store(tmp_path / "pool", suffix)
    run(tmp_path / "spooled", pool, model=model, **options)
    assert not read_again
    assert not list((tmp_path / "spooled/.work").glob("spills/*/*"))

    monkeypatch.setattr("dsir.pipeline.provisional.MARGIN", 0.01)
    monkeypatch.setattr("dsir.pipeline.provisional._SPARE_DOCUMENTS", 0)
    run(tmp_path / "thin", pool, model=model, **options)
    once = len(read_again)
    assert once

    without_a_spool(monkeypatch)
    run(tmp_path / "none", pool, model=model, **options)
    assert len(read_again) - once >= 2 * once
    assert snapshot(tmp_path / "spooled") == snapshot(tmp_path / "thin") == snapshot(tmp_path / "none")


def test_the_spool_holds_little_more_than_the_candidates_of_each_target(tmp_path, spooled_bytes, read_again):
    pool = store(tmp_path / "pool", "jsonl.zst")
    targets = {
        write_texts(tmp_path / f"{topic}.jsonl", [topic_text(RNG, topic, 60) for _ in range(150)]): share
        for topic, share in (("law", 0.7), ("sea", 0.3))
    }
    model = dsir.fit(dsir.Texts(TEXTS[::-1]), target=targets, out=tmp_path / "model.npz", quiet=True).out
    forecast = run(tmp_path / "out", pool, model=model, fraction=0.1, dry_run=True).forecast
    run(tmp_path / "out", pool, model=model, fraction=0.1)
    assert not read_again
    assert 0.12 < sum(spooled_bytes) / sum(len(text) + 45 for text in TEXTS) < 0.3
    assert forecast["spool_bytes"] == pytest.approx(sum(spooled_bytes), rel=0.25)


def test_only_the_files_with_rows_that_the_spool_lacks_are_read_again(
    tmp_path, monkeypatch, model, read_again
):
    law = [text for text in TEXTS if " law" in text]
    others = [text for text in TEXTS if " law" not in text]
    store(tmp_path / "pool/law", "jsonl.zst", law, files=1)
    store(tmp_path / "pool/others", "jsonl.zst", others)
    monkeypatch.setattr("dsir.pipeline.provisional.MARGIN", 0.01)
    run(tmp_path / "out", tmp_path / "pool", model=model, fraction=0.04, top_k=True)
    assert {span.file.path for (span,) in read_again} == {str(tmp_path / "pool/law/0.jsonl.zst")}


def test_a_plain_local_file_needs_no_spool(tmp_path, monkeypatch, model):
    monkeypatch.setattr(Spool, "writing", lambda *_: pytest.fail("a spool was written"))
    run(tmp_path / "out", store(tmp_path / "pool", "jsonl"), model=model, docs=100)
    assert len(texts_in(tmp_path / "out/data")) == 100


@pytest.mark.parametrize(
    "columns",
    [
        {"a": range(900), "text": TEXTS[:900], "z": pa.array(["x", "y", None] * 300).dictionary_encode()},
        {"text": pa.array(TEXTS[:900], pa.string_view()), "when": [datetime(1500, 1, 1)] * 900},
        {"text": TEXTS[:900], "meta.id": range(900), "meta": [{"id": -k} for k in range(900)]},
        {"text": TEXTS[:900]},
        {"text": pa.array(TEXTS[:900]).dictionary_encode(), "ids": pa.nulls(900, pa.list_(pa.uuid()))},
        {
            "text": TEXTS[:900],
            "meta": pa.array(
                [{"tags": [f"v{k % 97}"] * (k % 3)} if k % 7 else None for k in range(900)],
                pa.struct({"tags": pa.list_(pa.dictionary(pa.int32(), pa.string()))}),
            ),
        },
    ],
    ids=["dictionary", "int96", "dots", "text alone", "extension", "nested dictionary"],
)
def test_a_tables_other_columns_are_joined_to_the_spooled_text(tmp_path, monkeypatch, model, columns):
    table = pa.table(columns).replace_schema_metadata({"made by": "a test"})
    path = tmp_path / "pool/lang=en/a.parquet"
    path.parent.mkdir(parents=True)
    pq.write_table(
        table, path, row_group_size=200, use_deprecated_int96_timestamps=True, use_dictionary=False
    )
    run(tmp_path / "spooled", tmp_path / "pool", model=model, docs=100)
    records = table.to_pylist()
    wanted = [records[entry["row"]] | {"lang": "en"} for entry in table_in(tmp_path / "spooled/index")]
    assert table_in(tmp_path / "spooled/data") == wanted
    without_a_spool(monkeypatch)
    run(tmp_path / "none", tmp_path / "pool", model=model, docs=100)
    assert snapshot(tmp_path / "spooled") == snapshot(tmp_path / "none")


def test_a_dictionary_of_texts_is_not_spooled_with_every_block(tmp_path, model, spooled_bytes):
    pq.write_table(pa.table({"text": pa.array(TEXTS[:600]).dictionary_encode()}), tmp_path / "a.parquet")
    run(tmp_path / "out", tmp_path / "a.parquet", model=model, docs=60)
    assert 0 < sum(spooled_bytes) < 2 * sum(map(len, TEXTS[:600]))


def test_the_forecast_counts_whole_rows_for_chunks(tmp_path, model, spooled_bytes):
    pool = store(tmp_path / "pool", "jsonl.zst", [" ".join(TEXTS[k : k + 10]) for k in range(0, 6000, 10)])
    options = {"model": model, "fraction": 0.02, "chunk": 30}
    forecast = run(tmp_path / "out", pool, dry_run=True, **options).forecast
    run(tmp_path / "out", pool, **options)
    assert 0.9 < forecast["spool_bytes"] / sum(spooled_bytes) < 2


@pytest.mark.parametrize("is_still_full", [False, True])
def test_a_disk_that_fills_under_the_spool_is_named_and_the_rerun_finishes(
    tmp_path, monkeypatch, model, is_still_full
):
    pool = store(tmp_path / "pool", "jsonl.zst")
    run(tmp_path / "wanted", pool, model=model, fraction=0.1)
    real = spool._write_block
    room = iter(range(10))

    def write_block(*arguments):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    with monkeypatch.context() as patched:
        patched.setattr(spool, "_write_block", write_block)
        with pytest.raises(DsirError, match=r"out/\.work/spills/.*No space left.*\n.*--work-dir"):
            run(tmp_path / "out", pool, model=model, fraction=0.1, workers=1)
    if is_still_full:
        monkeypatch.setattr(spool, "_write_block", write_block)
        without_a_spool(monkeypatch)
    run(tmp_path / "out", pool, model=model, fraction=0.1)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "wanted")


@settings(max_examples=150)
@given(st.data())
def test_a_spool_with_any_byte_changed_gives_the_right_rows_or_an_error(tmp_path_factory, data):
    files = Spool(tmp_path_factory.mktemp("spool"))
    lines = [f'{{"text": "row {k}"}}\n' for k in range(9)]
    with files.writing("segment") as add:
        for rows in ([0, 2], [3], [5, 6, 8]):
            add(np.array(rows), LineRecords(Batch.of([lines[row] for row in rows]), Reader()))
    (path,) = (path for path in files.folder.iterdir() if path.is_file())
    stored = bytearray(path.read_bytes())
    stored[data.draw(st.integers(0, len(stored) - 1))] = data.draw(st.integers(0, 255))
    is_intact = stored == path.read_bytes()
    path.write_bytes(stored)
    wanted = np.array(sorted(data.draw(st.sets(st.sampled_from([0, 2, 3, 5, 6, 8]), min_size=1))))
    assert files.holds("segment", wanted)
    assert not files.holds("segment", np.append(wanted, 7))
    try:
        read = b"".join(records.lines().joined for _, records in files.read("segment", wanted, Reader()))
    except DsirError:
        assert not is_intact
        assert not files.holds("segment", wanted)
    else:
        assert read.decode() == "".join(lines[row] for row in wanted)


@pytest.mark.parametrize("dedupe", [True, False])
def test_the_order_and_the_names_of_files_change_no_text(tmp_path, monkeypatch, dedupe):
    monkeypatch.setattr("dsir.pipeline.sample.WHOLE_BYTES", 1 << 28)
    files = [TEXTS[:400], TEXTS[300:700], TEXTS[700:1000] + TEXTS[:50] * 3, TEXTS[:400]]
    selections = []
    for order in ("abcd", "dbac"):
        for name, texts in zip(order, files, strict=True):
            write_texts(tmp_path / order / f"{name}.jsonl.zst", texts)
        out = run(tmp_path / f"{order}.out", tmp_path / order, target=TARGET, fraction=0.1, dedupe=dedupe).out
        selections.append(Counter(texts_in(out / "data")))
    assert selections[0] == selections[1]
    assert (max(selections[0].values()) == 1) == dedupe


@pytest.mark.parametrize("dedupe", [True, False])
def test_a_new_shard_displaces_only_as_many_rows_as_it_brings(tmp_path, model, dedupe):
    pool = store(tmp_path / "pool", "jsonl", TEXTS[:2000])
    options = {"model": model, "docs": 200, "temperature": 10, "dedupe": dedupe}
    before = set(texts_in(run(tmp_path / "before", pool, **options).out / "data"))
    write_texts(pool / "0 first.jsonl", TEXTS[2000:2200])
    after = set(texts_in(run(tmp_path / "after", pool, **options).out / "data"))
    assert after - before
    assert after - before <= set(TEXTS[2000:2200])


def test_without_dedupe_each_copy_has_its_own_chance(tmp_path, monkeypatch, model):
    monkeypatch.setattr("dsir.pipeline.exact_copies.TASK_DOCUMENTS", 700)
    monkeypatch.setattr("dsir.pipeline.exact_copies.PARTITION_DOCUMENTS", 200)
    monkeypatch.setattr("dsir.runtime.exchange.BUFFER_BYTES", 2_000)
    for name in "ab":  # files with the same bytes, in which copies are neighbours
        write_texts(tmp_path / f"pool/{name}.jsonl.zst", [TEXTS[0]] * 1000 + TEXTS[1:501])
    run(tmp_path / "out", tmp_path / "pool", model=model, docs=900, temperature=1e6, dedupe=False)
    copies = Counter(texts_in(tmp_path / "out/data"))
    assert copies.pop(TEXTS[0]) == pytest.approx(600, abs=40)
    assert Counter(copies.values())[1] == pytest.approx(500 * 2 * 0.3 * 0.7, abs=35)
    assert Counter(copies.values())[2] == pytest.approx(500 * 0.3 * 0.3, abs=20)
    # A text that has a selected copy has more noise of its own than any that has none.
    noise = dict(zip(TEXTS[1:501], noise_of(TEXTS[1:501]), strict=True))
    assert min(noise[text] for text in copies) > max(noise[text] for text in noise.keys() - copies) - 1e-3
