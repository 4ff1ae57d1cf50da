"""What the sections of hygiene.py share: the corpus's files, and pools of texts."""

import json
from pathlib import Path

from harness import HERE, MOST_LOADED, lines_of

BENCHMARKS = ("arc", "gsm8k", "lambada", "mmlu", "piqa")
UNRELATED_TARGET = HERE.parent / "sample_data/target/contracts.jsonl"


def benchmark_files(web, half="target"):
    """Return the path of each of BENCHMARKS."""
    return [web / half / f"{name}.jsonl.zst" for name in BENCHMARKS]


def records_in(path):
    """Return the records of a file or folder that have text."""
    records = map(json.loads, lines_of(path, MOST_LOADED))
    return [record for record in records if record["text"].strip()]


def texts_in(path):
    return [record["text"] for record in records_in(path)]


def write_records(path, records):
    """Write JSON Lines, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    return path


def write_texts(path, texts):
    return write_records(path, ({"text": text} for text in texts))


def allowed_rows(pool, out, **options):
    """Select all that is allowed of a pool in one file, on one core. Returns the numbers of those rows."""
    import pyarrow.parquet as pq

    import dsir

    dsir.select(pool, out=out, fraction=1, min_tokens=0, workers=1, quiet=True, **options)
    return set(pq.read_table(Path(out, "index"))["row"].to_pylist())


def percent(part, whole, digits=1):
    return f"{100 * part / whole:.{digits}f}%" if whole else ""
