"""The pools of speed.py and downloads.py: distinct rows (distinct.py), stored as labs store them.

A pool is a folder of files. `Pools.make` writes those that are missing, on every core that is allowed.
"""

import json
import math
import os
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness import MOST_LOADED, bytes_in, in_another_process, lines_of, pool_in

FILE_BYTES = 250_000_000  # unpacked
SMALL_FILE_BYTES = 20_000_000
WARM_UP_BYTES = 5_000_000
ZSTD_LEVEL = 3
GROUP_ROWS = 1_000
COPY_BYTES = 8 << 20
JSON_BLOCK_BYTES = 32 << 20  # Arrow refuses a longer row
LAST_LATIN = "\u024f"


def write_zstd(files, folder, threads):
    each_file(files, threads, lambda file: one_frame([file], folder / f"{file.name}.zst"))


def write_one_frame(files, folder, threads):
    one_frame(files, folder / "all.jsonl.zst", threads)


def write_small_zstd(files, folder, threads):
    import zstandard

    def split(file):
        with open(file, "rb") as plain:
            while block := plain.read(SMALL_FILE_BYTES) + plain.readline():
                name = f"{file.stem}-{plain.tell():012d}.jsonl.zst"
                (folder / name).write_bytes(zstandard.compress(block, ZSTD_LEVEL))

    each_file(files, threads, split)


def write_gzip(files, folder, threads):
    from isal import igzip

    def pack(file):
        with open(file, "rb") as plain, igzip.open(folder / f"{file.name}.gz", "wb") as packed:
            shutil.copyfileobj(plain, packed, COPY_BYTES)

    each_file(files, threads, pack)


def write_parquet(files, folder, threads):
    import pyarrow.json
    import pyarrow.parquet as pq

    def convert(file):
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=JSON_BLOCK_BYTES)
        table = pyarrow.json.read_json(file, options)
        pq.write_table(table, folder / f"{file.stem}.parquet", GROUP_ROWS, compression="snappy")

    each_file(files, threads, convert)


def one_frame(files, path, threads=0):
    import zstandard

    compressor = zstandard.ZstdCompressor(ZSTD_LEVEL, threads=threads)
    with compressor.stream_writer(open(path, "wb")) as packed:
        for file in files:
            with open(file, "rb") as plain:
                shutil.copyfileobj(plain, packed, COPY_BYTES)


def each_file(files, threads, function):
    with ThreadPoolExecutor(threads) as workers:
        list(workers.map(function, files))


# The forms besides "plain" and "sorted", each of which is made from the plain files.
WRITERS = {
    "zstd": write_zstd,
    "small-zstd": write_small_zstd,
    "one-frame": write_one_frame,
    "gzip": write_gzip,
    "parquet": write_parquet,
}


@dataclass(frozen=True)
class Pool:
    size: int  # as plain JSON Lines, to within a row
    form: str = "plain"
    script: str = "all"  # or "english", "non-latin", or "escaped" for non-Latin in \u escapes

    @property
    def name(self):
        return f"{self.script}-{self.size}-{self.form}"

    @property
    def plain(self):
        return Pool(self.size, "plain", self.script)


class Pools:
    """Makes pools of a corpus's rows in `folder`, beside the file `target`."""

    def __init__(self, folder, corpus, given_target):
        self.folder = folder
        self.target = folder / "target.jsonl"
        self._corpus = pool_in(corpus).resolve()
        self._given_target = given_target

    def path(self, pool):
        return self.folder / pool.name

    def files(self, pool):
        return sorted(self.path(pool).iterdir())

    def stored_bytes(self, pool):
        return sum(file.stat().st_size for file in self.files(pool))

    def make(self, pools):
        """Write the target and the missing pools. A pool in a script that the corpus lacks is empty."""
        origin = self.folder / "corpus.txt"
        if origin.exists() and origin.read_text() != str(self._corpus):
            sys.exit(f"{self.folder} has pools of {origin.read_text()}. Choose another --data.")
        origin.write_text(str(self._corpus))
        in_another_process(self._write_missing, pools)
        os.sync()

    @cached_property
    def _lines(self):
        return lines_of(self._corpus, MOST_LOADED)

    def _write_missing(self, pools):
        target = lines_of(self._given_target, MOST_LOADED) if self._given_target else self._lines[:100]
        self.target.write_bytes(b"".join(target))
        threads = len(os.sched_getaffinity(0))
        rows_by_script = {}
        for pool in [*(pool.plain for pool in pools), *pools]:
            if self.path(pool).exists():
                continue
            start = time.perf_counter()
            unfinished = self.folder / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            if pool.form in WRITERS:
                WRITERS[pool.form](self.files(pool.plain), unfinished, threads)
            else:
                if pool.script not in rows_by_script:
                    rows_by_script[pool.script] = distinct_rows_in(pool.script, self._lines)
                if rows_by_script[pool.script]:
                    write = write_sorted if pool.form == "sorted" else write_plain
                    write(rows_by_script[pool.script], pool.size, unfinished, threads)
            unfinished.rename(self.path(pool))
            print(f"Made {pool.name} in {time.perf_counter() - start:.0f} s", file=sys.stderr)


def distinct_rows_in(script, lines):
    """Return a supply of shuffled rows in that script, or None if `lines` has none."""
    from distinct import DistinctRows

    if script == "all":
        chosen = list(lines)
    else:
        wanted = "english" if script == "english" else "non-latin"
        chosen = [line for line in lines if script_of(line) == wanted]
    random.Random(0).shuffle(chosen)
    return DistinctRows(chosen, escaped=script == "escaped") if chosen else None


def script_of(line):
    """Return "english", "non-latin" or None. Text that is all but wholly ASCII passes for English."""
    letters = [char for char in json.loads(line)["text"][:2000] if char.isalpha()]
    if sum(not char.isascii() for char in letters) <= len(letters) / 1000:
        return "english"
    if sum(char > LAST_LATIN for char in letters) > len(letters) / 2:
        return "non-latin"
    return None


def write_plain(rows, size, folder, threads):
    """Every file has rows of all copies of the corpus."""
    from distinct import write_blocks

    items = rows.mixed(size + size // 20)
    count = math.ceil(size / FILE_BYTES)

    def write(number):
        # The last file may be short, and then takes as few of the items.
        first, stop = (len(items) * min(k * FILE_BYTES, size) // size for k in (number, number + 1))
        blocks = (lines() for lines in items[first:stop])
        write_blocks(folder / f"{number:05d}.jsonl", blocks, min(FILE_BYTES, size - number * FILE_BYTES))

    each_file(range(count), threads, write)


def write_sorted(rows, size, folder, threads):
    """One zstd file, with one copy of the corpus after another."""
    from distinct import write_blocks

    write_blocks(folder / "all.jsonl.zst", rows.blocks(), size, ZSTD_LEVEL)


def add_pool_options(parser, size):
    parser.add_argument("--size", type=bytes_in, default=size, help="unpacked; default: %(default)s")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="keep the pools here, and reuse them")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the rows with this in their name")


@contextmanager
def pools_and_scratch(options):
    """Yield the `Pools` that the command line asks for, and a temporary folder on the same disk."""
    if options.data:
        options.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="dsir-benchmark-", dir=options.data) as name:
        scratch = Path(name)
        yield Pools(options.data or scratch, options.corpus, options.target), scratch
