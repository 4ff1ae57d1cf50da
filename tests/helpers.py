import gzip
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import zstandard
from click.testing import CliRunner
from dsir_cli.main import main

import dsir
from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.reporting.kl import KL_FEATURES
from dsir.sampling import gumbel

ROOT = Path(__file__).parent.parent
POOL = ROOT / "sample_data" / "pool"
CONTRACTS = ROOT / "sample_data" / "target" / "contracts.jsonl"
ASTRONOMY = ROOT / "sample_data" / "target" / "astronomy.jsonl"
AWKWARD = {"no": 0.7, "Wikipedia (en)": 0.29999, "off": 0, "rare": 0.00001}  # as weights
SMALL_JUDGE = replace(KL_FEATURES, buckets=2048)
PACKERS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress}


def cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, prog_name="dsir")


def write(path, data):
    """Write bytes, or records as JSON Lines, compressed as the suffix says."""
    if not isinstance(data, bytes):
        data = "".join(json.dumps(record) + "\n" for record in data).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(PACKERS.get(path.suffix, bytes)(data))
    return path


def lines_in(file_or_folder):
    lines = []
    for path in sorted(file_or_folder.iterdir()) if file_or_folder.is_dir() else [file_or_folder]:
        data = path.read_bytes()
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        if path.suffix == ".zst":
            data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
        lines += [line + b"\n" for line in data.split(b"\n")[:-1]]
    return lines


def records_in(file_or_folder):
    return [json.loads(line) for line in lines_in(file_or_folder)]


def table_in(folder):
    return pq.read_table(folder).to_pylist()


def snapshot(folder):
    """The bytes of every file that is not hidden."""
    names = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {str(name): (folder / name).read_bytes() for name in names if not name.parts[0].startswith(".")}


def without_sources(report):
    """A report without the places that its example rows came from."""
    report = json.loads(json.dumps(report))
    for tally in report["leaks"], report["duplicates"]:
        del tally["removed_rows"], tally["remaining_rows"]
    for target in report["targets"]:
        for row in (row for rows in target["examples"].values() for row in rows):
            for key in ("source", "row", "start", "end"):
                row.pop(key, None)
    return report


def texts_in(file_or_folder):
    return [record["text"] for record in records_in(file_or_folder)]


def noise_of(texts, seed=0):
    """The Gumbel noise of texts that have no copies."""
    return gumbel(digests(Batch.of(texts))[:, 0], seed, 0)


def write_texts(path, texts):
    return write(path, [{"id": k, "text": text} for k, text in enumerate(texts)])


def run(out, pool=POOL, **options):
    """`dsir select` with its defaults."""
    target = {} if "model" in options else {"target": CONTRACTS}
    return dsir.select(pool, out=out, quiet=True, **target | options)


def topic_text(rng, topic, words, vocabulary=2000):
    """Zipf-distributed words: half are common to all topics."""
    ranks = (vocabulary ** rng.random(words)).astype(int)
    return " ".join(
        f"{topic if own else 'w'}{rank}" for own, rank in zip(rng.random(words) < 0.5, ranks, strict=True)
    )


def letters_in(texts):
    return sum(len("".join(text.split())) for text in texts)


def write_domains(folder, rows=100, words=100, **sizes):
    """A file for each domain, on a topic of its own with so many words."""
    for k, (name, vocabulary) in enumerate(sizes.items()):
        rng = np.random.default_rng(k)
        texts = [topic_text(rng, name, words, vocabulary) for _ in range(rows)]
        write(folder / f"{name}.jsonl", [{"text": text, "meta": {"domain": name}} for text in texts])
    return folder


def mix(out, pool=POOL, **options):
    """A short `dsir mix`."""
    return dsir.mix(pool, out=out, quiet=True, **{"steps": 30, "repeats": 2} | options)


def prose(rng, words):
    """Text with a wide vocabulary, which shares no long run of words with another such text."""
    ranks = (50_000 ** rng.random(words)).astype(int)
    return " ".join(f"w{rank:x}" if rank < 100 else f"word{rank:x}" for rank in ranks)
