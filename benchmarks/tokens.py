"""`dsir tokenize` beside datatrove, and counts checked with `tokenizers`. Needs Linux and every extra.

    python benchmarks/tokens.py CORPUS [--size 1GB] [--data FOLDER] [--only speed|ids|counts]

CORPUS is as for speed.py. The tokenizers come from the Hugging Face Hub.

speed   Both tools write nanotron's files from the same zstd pool, a tenth of --size, on one core. dsir also
        runs on all of --size, for its memory. Its time includes starting; datatrove's does not.
ids     Every row of every .jsonl.zst file below CORPUS, against the ids of `tokenizers`.
counts  Selections and a blend, counted again with `tokenizers`.
"""

import json
import os
import re
import shutil
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
from contenders import texts
from harness import HERE, corpus_parser, pool_in, print_table, rounded, run, with_range
from pools import Pool, add_pool_options, pools_and_scratch

TOKENIZERS = ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
BLEND_TOKENS = 10_000_000


def reference(name):
    """Return a function from texts to their ids, in which no text is a special token."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(name)
    tokenizer.encode_special_tokens = True
    return lambda rows: [each.ids for each in tokenizer.encode_batch_fast(rows, add_special_tokens=False)]


def speed(options, pools, scratch):
    from huggingface_hub import snapshot_download

    small, large = Pool(options.size // 10, "zstd"), Pool(options.size, "zstd")
    pools.make([small, large])
    core = sorted(os.sched_getaffinity(0))[:1]
    tokenizer = Path(snapshot_download(options.tokenizer[0], allow_patterns="tokenizer*.json"))
    out = scratch / "out"

    def ours(pool):
        command = ["-m", "dsir_cli", "tokenize", pools.path(pool), "--tokenizer", str(tokenizer)]
        return run([*command, "--to", "nanotron", "--out", out], core)[:2]

    def theirs(pool):
        arguments = [pools.path(pool), pools.target, out, tokenizer / "tokenizer.json"]
        _, memory, printed = run([HERE / "contenders.py", "datatrove_tokens", *arguments], core)
        return float(printed.split()[-1]), memory

    rows = {
        "datatrove": (theirs, small),
        "dsir tokenize": (ours, small),
        "dsir tokenize, ten times": (ours, large),
    }
    ours(small)  # compiles
    rates = {name: [] for name in rows}
    memory = {name: [] for name in rows}
    for _ in range(options.repeats):
        for name, (tool, pool) in rows.items():
            shutil.rmtree(out)
            seconds, peak = tool(pool)
            rates[name].append(pool.size / seconds / 1e6)
            memory[name].append(peak / 1e6)
    shutil.rmtree(out)
    table = [
        [
            name,
            rounded(pool.size / 1e6),
            with_range(rates[name]),
            with_range(np.divide(rates[name], rates["datatrove"])),
            rounded(statistics.median(memory[name])),
        ]
        for name, (_, pool) in rows.items()
    ]
    print_table(
        f"One core, {options.tokenizer[0]}", ["", "MB", "MB/s", "Times datatrove", "Memory, MB"], table
    )


def ids(options, pools, scratch):
    import dsir
    from dsir.tokens.tokenizer import Tokenizer

    files = sorted(options.corpus.rglob("*.jsonl.zst"))
    rows = [text for file in files for text in texts(file) if text]
    table = []
    for name in options.tokenizer:
        result = dsir.tokenize(
            domain={"all": files},
            tokenizer=name,
            to="nanotron",
            out=scratch / "ids",
            overwrite=True,
            quiet=True,
        )
        (part,) = (result.out / "data/all").glob("*.ds")
        written = np.fromfile(part, result.manifest["dtype"])
        found = np.split(written, np.fromfile(f"{part}.index", "<u8")[:-1].astype(np.int64))
        end = result.manifest["tokenizer"]["eos_id"]
        pairs = zip(found, reference(name)(rows), strict=True)
        different = sum(ours.tolist() != [*expected, end] for ours, expected in pairs)
        table.append([name, Tokenizer(name).library, f"{len(rows):,}", f"{len(written):,}", different])
    print_table("Ids", ["Tokenizer", "Library", "Rows", "Tokens", "Rows that differ"], table)


def counts(options, pools, scratch):
    import dsir

    pools.make([])
    name = options.tokenizer[0]
    pool = pool_in(options.corpus)
    encode = reference(name)

    def lengths(folder):
        return list(map(len, encode(list(texts(folder)))))

    of_pool = lengths(pool)
    table = []
    for budget in ({"tokens": 100_000}, {"tokens": 2_000_000}, {"fraction": 0.1}):
        shutil.rmtree(scratch / "selected", ignore_errors=True)
        out = dsir.select(
            pool, target=pools.target, tokenizer=name, out=scratch / "selected", quiet=True, **budget
        ).out
        asked = budget.get("tokens") or int(budget["fraction"] * sum(of_pool))
        found = lengths(out / "data")
        table.append(
            [json.dumps(budget), *(f"{n:,}" for n in (asked, sum(found), asked - sum(found), max(found)))]
        )
    print_table(
        f"Selections, in tokens of {name}", ["Budget", "Asked", "Written", "Short by", "Longest row"], table
    )

    domains = sorted(path.name.partition(".")[0] for path in pool.iterdir())
    weights = scratch / "weights.json"
    weights.write_text(json.dumps(dict.fromkeys(domains, 1 / len(domains))))
    written = {}
    for unit in (name, "dsir"):
        out = scratch / f"blend-{len(written)}"
        dsir.blend(
            pool, weights=weights, tokens=BLEND_TOKENS, tokenizer=unit, by_domain=True, out=out, quiet=True
        )
        written[unit] = Counter({domain: sum(lengths(out / "data" / domain)) for domain in domains})
    table = [
        [
            f"--tokenizer {unit}",
            f"{found.total():,}",
            *(f"{found[domain] / found.total():.3%}" for domain in domains),
        ]
        for unit, found in written.items()
    ]
    print_table(
        f"Equal shares of {BLEND_TOKENS:,} tokens, counted with {name}", ["", "Tokens", *domains], table
    )


def main():
    parser = corpus_parser(__doc__)
    add_pool_options(parser, "1GB")
    parser.add_argument(
        "--tokenizer", nargs="+", default=TOKENIZERS, help="all are checked; the first is timed"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with pools_and_scratch(options) as (pools, scratch):
        for suite in (speed, ids, counts):
            if re.search(options.only, suite.__name__):
                suite(options, pools, scratch)


if __name__ == "__main__":
    main()
