"""The Python API beyond the jobs' keywords: models, Datasets, datatrove, notebooks and types."""

import os
import pickle
import typing
from html.parser import HTMLParser

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, mix, records_in, run, table_in, texts_in, write, write_texts
from hypothesis import given, settings
from hypothesis import strategies as st

import dsir
from dsir.features import twin
from dsir.features.ngrams import Features

ROWS = records_in(POOL)
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture(scope="module")
def selection(tmp_path_factory):
    """By `match`, for two targets."""
    return run(
        tmp_path_factory.mktemp("selection"),
        target={CONTRACTS: 2, ASTRONOMY: 1},
        docs=90,
        top_k=True,
        dedupe=False,
    )


@pytest.fixture(scope="module")
def pool():
    return datasets.Dataset.from_list(ROWS)


# Models


@settings(max_examples=50)
@given(st.lists(st.text(max_size=40), max_size=5))
def test_a_score_is_the_tables_sum_over_the_twins_buckets(model, texts):
    table = np.load(model)["tables"][0]
    wanted = [table[twin.buckets(text, Features())].sum() for text in texts]
    np.testing.assert_allclose(dsir.Model(model).score(texts), wanted, atol=1e-9)


def test_a_pickled_model_names_no_internal_module(model):
    pickled = pickle.dumps(dsir.Model(model))
    assert b"dsir." not in pickled.replace(os.fsencode(model), b"")
    assert pickle.loads(pickled).score(TEXTS[:9]).tolist() == dsir.Model(model).score(TEXTS[:9]).tolist()


def test_scores_are_those_of_the_score_job_for_any_kind_of_column(tmp_path, selection, pool, tiny_units):
    model = pickle.loads(pickle.dumps(dsir.Model(selection.out / "model.npz")))
    table = pq.read_table(dsir.score(POOL, model=model, out=tmp_path, quiet=True).out / "scores")
    wanted, array = np.stack([table["log_weight_0"], table["log_weight_1"]], axis=1), pa.array(TEXTS)
    columns = [
        TEXTS,
        iter(TEXTS),
        np.array(TEXTS),
        array,
        array.to_pandas(),
        pool["text"],
        array.dictionary_encode(),
    ]
    columns += [pa.chunked_array([array[:7], array[7:7], array[7:]]), array.cast(pa.string_view())]
    for column in columns:
        np.testing.assert_array_equal(model.score(column), wanted)
    assert model.score([]).shape == model.score(array[:0]).shape == (0, 2)
    assert (model.targets, model.settings["method"]) == ([str(CONTRACTS), str(ASTRONOMY)], "match")


def test_nulls_surrogates_and_messages_read_as_in_a_file(model):
    model, chat = (
        dsir.Model(model),
        [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}],
    )
    wanted = model.score(["", "a b\n\nc", "x \ufffd"]).tolist()
    assert model.score([None, chat, "x \ud800"]).tolist() == wanted
    assert model.score(pa.array([None, chat])).tolist() == wanted[:2]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("one text", "not one str"),
        (["a", 3], "Text 1: it is a number"),
        (pa.array([1, 2]), "Text 0: it is a number"),
        ([{"text": "a"}], "Text 0: it is an object"),
        (pa.array([b"a", b"\xff"]), "Text 1: not UTF-8"),
    ],
)
def test_what_is_not_text_is_refused(model, texts, message):
    with pytest.raises(dsir.DsirError, match=message):
        dsir.Model(model).score(texts)


@pytest.mark.parametrize("format", [None, "arrow", "pandas", "numpy"])
def test_the_mapper_adds_scores_in_any_format(model, format):
    rows = [{"q": text[:50], "meta": {"a": text[50:]}, "tokens": k} for k, text in enumerate(TEXTS[::40])]
    texts, model = [f"{row['q']}\n{row['meta']['a']}" for row in rows], dsir.Model(model)
    mapper = model.mapper(["q", "meta.a"], column="law")
    found = datasets.Dataset.from_list(rows).with_format(format)
    for _ in range(2):  # the second time, the columns are replaced
        found = found.map(mapper, batched=True, batch_size=8)
    assert found.with_format(None).to_list() == [
        row | {"law": weight, "dsir_tokens": len(twin.tokens(text, "fast"))}
        for row, text, weight in zip(rows, texts, model.score(texts), strict=True)
    ]


@pytest.mark.parametrize("format", [None, "numpy", "pandas", "arrow"])
@pytest.mark.parametrize("wrap", [str, lambda text: {"role": "user", "content": text}], ids=["text", "chat"])
def test_the_mapper_reads_lists_in_any_format(model, format, wrap):
    model, rows = dsir.Model(model), [[wrap("the lessee"), wrap("shall pay")], [wrap("a star")]]
    scored = datasets.Dataset.from_dict({"text": rows}).with_format(format).map(model.mapper(), batched=True)
    assert list(scored.with_format(None)["log_weight"]) == model.score(rows).tolist()


def test_the_mapper_gives_a_stream_plain_numbers_and_takes_whole_batches(model):
    rows, mapper = datasets.Dataset.from_dict({"text": ["the lessee"]}), dsir.Model(model).mapper()
    (row,) = rows.to_iterable_dataset().map(mapper, batched=True)
    assert list(map(type, row.values())) == [str, float, int]
    with pytest.raises(dsir.UsageError, match="no input_columns"):
        rows.map(mapper, batched=True, input_columns="text")


def test_a_pandas_column_of_objects_reads_as_a_list(model):
    model = dsir.Model(model)
    wanted = model.score(["a\ud800", ["the", "rent"], None, None])
    column = pd.Series(["a\ud800", ["the", "rent"], np.nan, pd.NA], dtype=object)
    np.testing.assert_array_equal(model.score(column), wanted)
    np.testing.assert_array_equal(model.score(column.tolist()[:3]), wanted[:3])
    with pytest.raises(dsir.DsirError, match="Text 1: it is a number"):
        model.score(pd.Series(["a", 3], dtype=object))


def test_the_mapper_streams_and_is_cached_by_its_model(model, selection, pool):
    one, two = (dsir.Model(path) for path in (model, selection.out / "model.npz"))
    first = next(iter(pool.to_iterable_dataset().map(two.mapper(), batched=True, batch_size=4)))
    assert [first["log_weight_0"], first["log_weight_1"]] == two.score(TEXTS[:1])[0].tolist()
    hashed = datasets.fingerprint.Hasher.hash
    assert hashed(one.mapper()) == hashed(dsir.Model(model).mapper()) != hashed(two.mapper())
    with pytest.raises(dsir.UsageError, match="batched=True"):
        pool.map(one.mapper())
    with pytest.raises(dsir.DsirError, match=r'no field "body".*\nUse text_field text\.'):
        pool.map(one.mapper("body"), batched=True)


# Datasets


@pytest.mark.full_report
def test_datasets_select_what_their_files_do(tmp_path, selection, pool):
    first, second = (datasets.Dataset.from_list(records_in(path)) for path in (CONTRACTS, ASTRONOMY))
    result = run(tmp_path, pool, target={first: 2, second: 1}, docs=90, top_k=True, dedupe=False)
    assert records_in(result.out / "data") == records_in(selection.out / "data")
    assert result.report["kl_reduction"] == selection.report["kl_reduction"]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_view_of_files_is_read_in_its_order_and_indexed_by_its_rows(
    tmp_path, model, pool, tiny_units, format
):
    pool.save_to_disk(tmp_path / "saved", num_shards=3)
    view = datasets.load_from_disk(tmp_path / "saved").shuffle(seed=0).select(range(700))
    view = view.rename_column("text", "body").with_format("numpy")
    options = {"model": model, "docs": 50, "text_field": "body", "seed": 3, "domain_field": "id"}
    result = run(tmp_path / "out", view, format=format, **options)
    found = (records_in if format == "jsonl" else table_in)(result.out / "data")
    assert found == view.select([entry["row"] for entry in table_in(result.out / "index")]).to_list()
    assert found == records_in(
        run(tmp_path / "file", write(tmp_path / "view.jsonl", view.to_list()), **options).out / "data"
    )


def test_a_large_dataset_is_sampled_all_over(tmp_path, pool, tiny_units, monkeypatch):
    monkeypatch.setattr("dsir.pipeline.sample.WHOLE_BYTES", 1000)
    monkeypatch.setattr("dsir.pipeline.sample.SAMPLE_BYTES", 300_000)
    monkeypatch.setattr("dsir.io.sample_plan.WINDOW_BYTES", 4000)
    even = datasets.Dataset.from_dict({"text": [f"w{k // 500} " * 100 for k in range(2000)]})
    out = dsir.fit(
        even,
        target=CONTRACTS,
        method="dsir",
        ngrams=1,
        buckets=99,
        dedupe=False,
        out=tmp_path / "m",
        quiet=True,
    ).out
    counts = np.load(out)["pool_counts"]
    np.testing.assert_allclose(counts[counts > 0], [25_000] * 4, rtol=0.1)


def test_the_same_dataset_resumes_and_another_is_another_run(tmp_path, model, caplog):
    def dataset(last):
        return datasets.Dataset.from_dict({"text": TEXTS[:50]}).map(
            lambda _, k: {"k": next(last)}, with_indices=True, new_fingerprint="same"
        )

    first = run(tmp_path, dataset(iter(range(99))), model=model, docs=5)
    assert run(tmp_path, dataset(iter(range(99))), model=model, docs=5).manifest == first.manifest
    with pytest.raises(dsir.DsirError, match="its pool differs"):
        run(tmp_path, dataset(iter(range(1, 99))), model=model, docs=5)


def test_datasets_serve_beside_files_and_in_every_role(tmp_path, model, pool):
    head, held = pool.select(range(200)), datasets.Dataset.from_list(records_in(ASTRONOMY))
    options = {"model": model, "docs": 300, "chunk": 200, "heldout": held, "exclude": pool.select([0])}
    result = run(tmp_path / "out", [head, POOL / "weather.jsonl"], **options)
    assert {entry["source"][:8] for entry in table_in(result.out / "index")} == {"dataset:", str(POOL)[:8]}
    assert (result.report["judged_on"], result.manifest["filtered"]["excluded"] > 0) == ("heldout", True)
    assert run(tmp_path / "dry", head, model=model, docs=9, dry_run=True).forecast["pool"]["documents"] == 200
    again = dsir.report(pool.select(range(60)), pool=pool, target=held, out=tmp_path / "report", quiet=True)
    assert again.report["verdict"] == "closer"


def test_datasets_as_domains(tmp_path):
    files = {name: POOL / f"{name}.jsonl" for name in ("code", "weather")}
    domain = {name: datasets.Dataset.from_list(records_in(path)) for name, path in files.items()}
    result = mix(tmp_path / "mix", None, domain=domain)
    assert result.weights == mix(tmp_path / "files", None, domain=files).weights
    assert (result.out / "report.html").read_text() == Frame(result._repr_html_()).attributes["srcdoc"]
    options = {
        "weights": result.out / "weights.json",
        "tokens": 5000,
        "out": tmp_path / "blend",
        "quiet": True,
    }
    with pytest.raises(dsir.UsageError, match="has no paths for code, weather"):
        dsir.blend(**options)
    assert set(texts_in(dsir.blend(domain=domain, **options).out / "data")) <= set(TEXTS)
    with pytest.raises(dsir.UsageError, match="no name to call a domain by"):
        mix(tmp_path / "nameless", list(domain.values()))


def test_what_is_not_a_dataset_is_refused_with_the_fix(tmp_path, pool):
    wrong = {
        "one split of the DatasetDict. It has: train": datasets.DatasetDict(train=pool),
        "IterableDataset cannot be read twice": pool.to_iterable_dataset(),
        "has a transform": pool.with_transform(dict),
        "not dict": ROWS[:2],
        "not Column": pool["text"],
        "is empty": pool.select([]),
        "row 1: no field": pool.rename_column("text", "body"),
    }
    for message, its in wrong.items():
        for options in ({"pool": its}, {"target": its}):
            with pytest.raises(dsir.DsirError, match=message):
                run(tmp_path, docs=1, **options)


# datatrove


def test_the_filter_keeps_what_the_selections_cut_offs_do(tmp_path, selection):
    pytest.importorskip("datatrove")
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    from dsir.datatrove import DsirFilter

    cutoffs = [target["scores"]["cutoff"] for target in selection.report["targets"]]
    kept, dropped = (JsonlWriter(str(tmp_path / name), compression=None) for name in ("kept", "dropped"))
    step = DsirFilter(selection.out / "model.npz", cutoffs, exclusion_writer=dropped)
    LocalPipelineExecutor([JsonlReader(str(POOL)), step, kept], logging_dir=str(tmp_path / "logs")).run()
    assert texts_in(tmp_path / "kept") == texts_in(selection.out / "data")
    for row, entry in zip(records_in(tmp_path / "kept"), table_in(selection.out / "index"), strict=True):
        assert row["metadata"][f"log_weight_{entry['target']}"] == entry["log_weight"]
    assert {row["metadata"]["filter_reason"] for row in records_in(tmp_path / "dropped")} == {"cutoff"}


@pytest.mark.parametrize("cutoff", ["high", {"a": 1}, None, [1, 2, 3]], ids=str)
def test_a_cut_off_is_a_number_for_each_target(model, cutoff):
    pytest.importorskip("datatrove")
    from dsir.datatrove import DsirFilter

    with pytest.raises(dsir.UsageError, match="cutoff must be a number"):
        DsirFilter(model, cutoff)


def test_a_seeded_filter_keeps_a_document_with_gumbels_probability(model):
    pytest.importorskip("datatrove")
    from datatrove.data import Document

    from dsir.datatrove import DsirFilter

    documents, (weight,) = (
        [Document("the lessee", str(k)) for k in range(4000)],
        dsir.Model(model).score(["the lessee"]),
    )

    def kept(**options):
        return [
            doc.id
            for doc in pickle.loads(pickle.dumps(DsirFilter(model, weight + 1, **options))).run(documents)
        ]

    assert len(kept(seed=1)) / 4000 == pytest.approx(1 - np.exp(-np.exp(-1)), abs=0.025)
    assert kept(seed=1) == kept(seed=1, batch_size=77) != kept(seed=2) != kept() == []
    assert DsirFilter(model, -np.inf).filter(Document(" ", "0")) == (False, "empty")
    with pytest.raises(dsir.UsageError, match="cutoff"):
        DsirFilter(model, [1, 2])


# Notebooks and types


class Frame(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes = dict(attributes)


def test_a_notebook_shows_the_page_in_a_frame_that_text_cannot_leave(tmp_path, model):
    pool = write_texts(
        tmp_path / "pool.jsonl", [f'"></iframe><script>{k} &amp; {text}' for k, text in enumerate(TEXTS[:40])]
    )
    result = run(tmp_path / "out", pool, model=model, docs=10)
    frame = Frame(result._repr_html_())
    assert (frame.tags, frame.attributes["sandbox"]) == (["iframe"], None)
    assert frame.attributes["srcdoc"] == (result.out / "report.html").read_text()
    assert len(repr(result)) < 300
    run(tmp_path / "out", pool, model=model, docs=11, overwrite=True)
    assert result._repr_html_() is None


def test_every_job_returns_an_exported_type():
    exported = {name: getattr(dsir, name) for name in dir(dsir) if name in dsir.__all__}
    for name in filter(str.islower, dsir.__all__):
        assert typing.get_type_hints(exported[name])["return"] in (str, *exported.values())
    assert exported.keys() == set(dsir.__all__)
