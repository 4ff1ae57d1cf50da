"""What the speed benchmarks share: reading a corpus, timing a process, and printing figures."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
MOST_LOADED = 500_000_000


def lines_of(name, most):
    from xopen import xopen

    from dsir.io.paths import find

    files, lines = find([str(name)])[0], []
    for file in files:
        with xopen(file.path, "rb", threads=0, format=file.compression) as stream:
            lines += stream.readlines(most // len(files))
    rows = (line.removeprefix(b"\xef\xbb\xbf").strip() for line in lines)
    return [row + b"\n" for row in rows if row and json.loads(row)["text"]]


def pool_in(corpus):
    return next((path for path in (corpus / "raw", corpus / "pool") if path.is_dir()), corpus)


def bytes_in(size):
    from dsir.options import amount_of

    return int(amount_of("bytes", size, "--size"))


def in_another_process(function, *arguments):
    """Return the result of a call made elsewhere, since a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1) as helper:
        return helper.submit(function, *arguments).result()


def read_through(path):
    """So that it is in the page cache, which some machines empty within a minute."""
    block = bytearray(1 << 20)
    for file in filter(Path.is_file, [path, *path.glob("*")]):
        with open(file, "rb", buffering=0) as stream:
            while stream.readinto(block):
                pass


def run(command, cores, python=None):
    """Wall seconds, peak resident bytes and standard output of one process, whose inputs are read first.

    `command` has the arguments to Python. `python` is a list that starts another Python than this one.
    """
    for argument in command:
        if isinstance(argument, Path):
            read_through(argument)
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*(python or [sys.executable]), *map(str, command)],
            stdout=out,
            stderr=errors,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        out.seek(0)
        errors.seek(0)
        if status:
            sys.exit(errors.read().decode(errors="replace")[-2000:])
        return seconds, usage.ru_maxrss * 1024, out.read()


def rounded(figure):
    """Three significant digits, without an exponent."""
    return f"{float(f'{figure:.3g}'):,g}"


def with_range(figures):
    return f"{rounded(statistics.median(figures))} ({rounded(min(figures))}–{rounded(max(figures))})"


def print_table(title, header, rows):
    """Print a title and a Markdown table, whose first column has names and the others figures."""
    print(f"{title}\n")
    print(f"| {' | '.join(header)} |")
    print("|---|" + "--:|" * (len(header) - 1))
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)


def corpus_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--target", type=Path, help="default: the corpus's first 100 rows")
    return parser
