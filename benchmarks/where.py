"""What one condition of --where adds to reading and scoring on one core, and what Parquet's statistics save.

    python benchmarks/where.py POOL TARGET [--size 100MB] [--repeats 7]

POOL and TARGET are JSON Lines with a `text` field. The pool's rows are repeated up to --size, and given
made-up fields. 99% of the rows meet each condition but the last, so little scoring is saved. Each time is the
least of --repeats, in processor seconds.
"""

import argparse
import csv
import itertools
import json
import random
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import MOST_LOADED, bytes_in, lines_of, print_table

import dsir
from dsir.io.formats import open_span
from dsir.io.records import Reader
from dsir.io.shards import Span
from dsir.io.sources import Source
from dsir.model import LogWeights

FILES = ("a.jsonl", "a.csv", "a.parquet")
CONDITIONS = ("language in en,de", "score > 0", "date > 2020-01-01", "url ~ /page/[1-9]", "tags != spam")
SORTED_TENTH = "part = 0"


def prepare(pool, size, folder):
    texts = [json.loads(line)["text"] for line in lines_of(pool, MOST_LOADED)]
    count = bytes_in(size) * len(texts) // sum(len(text.encode()) for text in texts)
    rng = random.Random(0)
    rows = [
        {
            "text": text,
            "language": rng.choice(["en", "de"]),
            "score": rng.random(),
            "date": (datetime(2020, 1, 1) + timedelta(minutes=k)).isoformat() + "Z",
            "url": f"https://www.example.org/page/{k}",
            "tags": rng.sample(["art", "law", "news", "sport"], 2),
            "part": 10 * k // count,
        }
        for k, text in enumerate(itertools.islice(itertools.cycle(texts), count))
    ]
    for row in rows[::100]:
        row |= {"language": "fr", "score": 0.0, "date": "2019-01-01T00:00:00Z", "url": "/", "tags": ["spam"]}
    with open(folder / "a.jsonl", "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    with open(folder / "a.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet", row_group_size=1000)


def seconds(path, score, where=None, field=None):
    """Return how long it takes to read and score a file, with a condition or with a `field` as numbers."""
    reader = Reader().with_where(where)
    (file,) = Source.find(path, reader).files
    start = time.process_time()
    with open_span(Span(file), reader, keep=[field] if field else ()) as cursor:
        for rows in cursor.rows():
            score([rows.batch])
            if field:
                rows.numbers(field, "--score-field")
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pool")
    parser.add_argument("target")
    parser.add_argument("--size", default="100MB")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    cases = {where: {"where": where} for where in (*CONDITIONS, SORTED_TENTH)}
    cases["a field as numbers"] = {"field": "score"}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(options.pool, options.size, folder)
        model = dsir.fit(options.pool, target=options.target, out=folder / "model.npz", quiet=True)
        score = LogWeights.of(dsir.Model(model.out))
        table = []
        for name, case in cases.items():
            table.append([name])
            for path in (folder / file for file in FILES):
                pairs = [(seconds(path, score, **case), seconds(path, score)) for _ in range(options.repeats)]
                with_case, without = map(min, zip(*pairs, strict=True))
                table[-1].append(f"{with_case / without:.2f}")
    print_table("Time with the condition, over time without", ["Condition", *FILES], table)


if __name__ == "__main__":
    main()
