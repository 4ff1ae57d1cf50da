"""How much `dsir select` downloads of a pool in an object store. Needs Linux and the `s3` extra.

    python benchmarks/downloads.py CORPUS [--target PATH] [--size 5GB] [--data FOLDER] [--latency 0.03]

CORPUS and the pools are as for speed.py, and the two can share --data. A server on loopback
(counting_store.py) holds the pool. One worker selects a tenth of it, into a local folder.

With --latency, each selection is run again, and the server waits so many seconds before each answer. The
waits that do not lengthen the run were hidden behind its computing.
"""

import os
import re
import shutil
import sys

from counting_store import serving
from harness import corpus_parser, print_table, read_through, run
from pools import WARM_UP_BYTES, Pool, add_pool_options, pools_and_scratch

FORMS = {
    "zstd in files of 250 MB": "zstd",
    "zstd in files of 20 MB": "small-zstd",
    "zstd in one file": "one-frame",
    "zstd in one sorted file": "sorted",
    "Parquet": "parquet",
    "plain JSON Lines": "plain",
}


def select(pool, pools, scratch, server, latency=0):
    """Return the seconds and the peak bytes of memory. The server's counts are then those of this run."""
    read_through(pools.path(pool))
    server.latency = latency
    server.requests = 0
    server.bytes_sent = 0
    out = scratch / "out"
    command = ["select", f"s3://{pool.name}", "--target", pools.target, "--fraction", 0.1, "--out", out]
    seconds, memory, _ = run(["-m", "dsir_cli", *command], [min(os.sched_getaffinity(0))])
    shutil.rmtree(out)
    os.sync()
    return seconds, memory


def figures(pool, pools, scratch, server, latency):
    """Return one row of the table, by column."""
    select(Pool(WARM_UP_BYTES, pool.form), pools, scratch, server)
    seconds, memory = select(pool, pools, scratch, server)
    stored = pools.stored_bytes(pool)
    row = {
        "Stored, MB": f"{stored / 1e6:,.0f}",
        "Sent over stored": f"{server.bytes_sent / stored:.2f}",
        "Requests": f"{server.requests:,}",
        "Peak memory, MB": f"{memory / 1e6:,.0f}",
        "Seconds": f"{seconds:.1f}",
    }
    if latency:
        delayed_seconds, _ = select(pool, pools, scratch, server, latency)
        row["Seconds that the server waited"] = f"{server.requests * latency:.1f}"
        row["Seconds that this added"] = f"{delayed_seconds - seconds:.1f}"
    return row


def main():
    parser = corpus_parser(__doc__)
    add_pool_options(parser, "5GB")
    parser.add_argument("--latency", type=float, default=0, metavar="SECONDS")
    options = parser.parse_args()
    wanted = {name: Pool(options.size, form) for name, form in FORMS.items() if re.search(options.only, name)}
    if not wanted:
        parser.error("--only matches no row")

    table = []
    with pools_and_scratch(options) as (pools, scratch):
        pools.make([*wanted.values(), *(Pool(WARM_UP_BYTES, pool.form) for pool in wanted.values())])
        with serving(pools.folder) as server:
            for name, pool in wanted.items():
                row = {"Pool": name} | figures(pool, pools, scratch, server, options.latency)
                table.append(row.values())
                print(*row.values(), sep=" | ", file=sys.stderr)
    print_table(f"A tenth of {options.size / 1e9:g} GB, unpacked", list(row), table)


if __name__ == "__main__":
    main()
