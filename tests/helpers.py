import gzip
import json
from pathlib import Path

import pyarrow.parquet as pq
import zstandard
from click.testing import CliRunner
from dsir_cli.main import main

ROOT = Path(__file__).parent.parent
POOL = ROOT / "sample_data" / "pool"
CONTRACTS = ROOT / "sample_data" / "target" / "contracts.jsonl"
ASTRONOMY = ROOT / "sample_data" / "target" / "astronomy.jsonl"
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


def lines_in(place):
    lines = []
    for path in sorted(place.iterdir()) if place.is_dir() else [place]:
        data = path.read_bytes()
        if path.suffix == ".gz":
            data = gzip.decompress(data)
        if path.suffix == ".zst":
            data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
        lines += [line + b"\n" for line in data.split(b"\n")[:-1]]
    return lines


def records_in(place):
    return [json.loads(line) for line in lines_in(place)]


def table_in(folder):
    return pq.read_table(folder).to_pylist()


def snapshot(folder):
    """The bytes of every file that is not hidden."""
    names = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {str(name): (folder / name).read_bytes() for name in names if not name.parts[0].startswith(".")}
