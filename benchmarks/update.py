"""The time of `dsir select --update`, over that of the first run. Needs Linux.

    python benchmarks/update.py CORPUS [--target PATH] [--size 5GB] [--data FOLDER]

CORPUS is as for speed.py, and the pool is of its zstd files. The cut-off is the one that takes a tenth of the
first file. After the first run, a twentieth more files are added.
"""

import json
import os
import shutil

from harness import corpus_parser, print_table, run, with_range
from pools import Pool, add_pool_options, pools_and_scratch

ADDED = 20  # one file is added for so many


def main():
    parser = corpus_parser(__doc__)
    add_pool_options(parser, "5GB")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    all_cores = sorted(os.sched_getaffinity(0))
    with pools_and_scratch(options) as (pools, scratch):
        whole = Pool(options.size + options.size // ADDED, "zstd")
        pools.make([whole])
        files = pools.files(whole)
        earlier = files[: -max(len(files) // (ADDED + 1), 1)]
        select = ["-m", "dsir_cli", "select"]
        trial = [
            *select,
            files[0],
            "--target",
            pools.target,
            "--fraction",
            0.1,
            "--out",
            scratch / "trial",
            "--json",
        ]
        cutoff = json.loads(run(trial, all_cores)[2])["budget"]["min_score"]
        out = scratch / "out"
        flags = ["--model", scratch / "trial/model.npz", f"--min-score={cutoff}", "--out", str(out)]
        table = []
        for workers in sorted({1, len(all_cores)}):
            cores = all_cores[:workers]
            first, update = [], []
            for _ in range(options.repeats):
                shutil.rmtree(out, ignore_errors=True)
                os.sync()
                first.append(run([*select, *earlier, *flags], cores)[0])
                os.sync()
                update.append(run([*select, *files, *flags, "--update"], cores)[0])
            ratios = [later / before for before, later in zip(first, update, strict=True)]
            table.append([workers, with_range(first), with_range(update), with_range(ratios)])
        manifest = json.loads((out / "manifest.json").read_text())
    added = manifest["updates"][0]["documents"]
    title = (
        f"{len(earlier)} files and {len(files) - len(earlier)} more. The update selected "
        f"{added['selected']:,} rows and dropped {added['filtered']:,}, "
        f"for {manifest['documents']['selected']:,} in all."
    )
    print_table(title, ["Workers", "First run, s", "Update, s", "Ratio"], table)


if __name__ == "__main__":
    main()
