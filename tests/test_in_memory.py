"""DataFrames, Arrow tables and Texts as inputs."""

import pandas as pd
import pyarrow as pa
import pytest
from helpers import ASTRONOMY, CONTRACTS, POOL, mix, records_in, run, table_in, texts_in, write

import dsir
from dsir import DsirError, UsageError

RECORDS = [{"id": r["id"], "text": r["text"], "domain": r["meta"]["domain"]} for r in records_in(POOL)[::4]]
TABLES = {
    "pandas": lambda rows: pd.DataFrame(rows, index=range(7, 7 + 2 * len(rows), 2)),
    "polars": lambda rows: pytest.importorskip("polars").DataFrame(rows),
    "arrow": lambda rows: pa.concat_tables(pa.Table.from_pylist(part) for part in (rows[:1], rows[1:])),
    "record batch": pa.RecordBatch.from_pylist,
}


def weights_in(out):
    return [(row["row"], row["log_weight"]) for row in table_in(out / "index")]


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_selects_as_its_file_does(tmp_path, tiny_units, kind):
    table = TABLES[kind]
    files = run(tmp_path / "files", write(tmp_path / "a.jsonl", RECORDS), docs=40, method="dsir").out
    options = {"docs": 40, "method": "dsir", "target": table(records_in(CONTRACTS))}
    out = run(tmp_path / "out", table(RECORDS), format="parquet", **options).out
    assert table_in(out / "data") == records_in(files / "data")
    assert weights_in(out) == weights_in(files)
    assert run(out, table(RECORDS), format="parquet", **options).manifest["documents"]["selected"] == 40
    with pytest.raises(DsirError, match="its pool differs"):
        run(out, table([*RECORDS[:-1], RECORDS[-1] | {"domain": "x"}]), format="parquet", **options)


def test_a_dataframe_serves_every_command(tmp_path, model):
    frame = pd.DataFrame(RECORDS).set_index("id")
    mixed = mix(tmp_path / "mix", frame, domain_field="domain", target=frame[:30], steps=1, repeats=1)
    assert set(mixed.weights) == set(frame["domain"])
    weights = mixed.out / "weights.json"
    dsir.blend(frame, weights=weights, tokens=9000, decontaminate=False, out=tmp_path / "blend", quiet=True)
    assert all(row in RECORDS for row in records_in(tmp_path / "blend/data"))
    options = {"model": model, "fraction": 1, "heldout": frame[:30], "target_field": "text"}
    rest = records_in(run(tmp_path / "out", frame, exclude=frame[:1], **options).out / "data")
    assert RECORDS[0] not in rest
    assert RECORDS[-1] in rest


def test_a_missing_value_in_a_dataframe_is_an_empty_text(tmp_path, model):
    frame = pd.DataFrame({"text": ["the rent is due", float("nan"), None]}, dtype=object)
    assert run(tmp_path / "out", frame, model=model, docs=3).manifest["filtered"]["empty"] == 2


def test_texts_are_a_target_whatever_the_pools_field(tmp_path):
    pool = write(tmp_path / "a.jsonl", [{"meta": {"body": record["text"]}} for record in RECORDS])
    options = {"docs": 40, "method": "dsir", "text_field": "meta.body"}
    files = run(tmp_path / "files", pool, target={CONTRACTS: 2, ASTRONOMY: 1}, target_field="text", **options)
    target = {dsir.Texts(texts_in(CONTRACTS)): 2, dsir.Texts(pd.Series(texts_in(ASTRONOMY))): 1}
    assert weights_in(run(tmp_path / "out", pool, target=target, **options).out) == weights_in(files.out)


def test_a_text_that_names_a_file_stays_a_text(tmp_path, model):
    run(tmp_path / "out", dsir.Texts([str(CONTRACTS), "*"]), model=model, docs=2)
    assert texts_in(tmp_path / "out/data") == [str(CONTRACTS), "*"]


@pytest.mark.parametrize("text", ["Who pays the rent?", "The lessee shall pay the rent. " * 500])
def test_a_plain_list_of_texts_is_answered_with_the_way_to_give_them(tmp_path, text):
    with pytest.raises(DsirError, match=r"dsir\.Texts"):
        run(tmp_path / "out", target=[text], docs=1)


def test_what_is_no_table_or_has_no_rows_is_refused(tmp_path, model):
    with pytest.raises(UsageError, match="column other"):
        run(tmp_path / "out", pd.DataFrame({"text": ["a", "b"], "other": [1, "x"]}), model=model, docs=1)
    with pytest.raises(UsageError, match="not one str"):
        dsir.Texts("one text")
    for empty in (dsir.Texts([]), pd.DataFrame({"text": []})):
        with pytest.raises(DsirError, match="is empty"):
            run(tmp_path / "out", target=empty, docs=1)
