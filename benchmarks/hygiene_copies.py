"""The `copies` section of hygiene.py: how many near-copies are found, and whether the drops are copies."""

import json
import random
import re
import time
import unicodedata
from collections import Counter, defaultdict

from harness import print_table, rounded
from hygiene_files import (
    UNRELATED_TARGET,
    allowed_rows,
    percent,
    records_in,
    texts_in,
    write_texts,
)
from hygiene_peers import rows_that_minhash_keeps

EDITED_SHARE = 0.02
MARGIN_WORDS = 30  # of a header, and of a footer
RUN_WORDS = 5
LEVELS = (0.5, 0.8)  # what "most" of a page may mean


def edited(text, other_words, rng):
    """Return `text` with 2% of its words, and at least one, replaced by random words."""
    parts = re.split(r"(\S+)", text)
    places = range(1, len(parts), 2)
    for place in rng.sample(places, max(round(EDITED_SHARE * len(places)), 1)):
        parts[place] = rng.choice(other_words)
    return "".join(parts)


def reframed(text, whole_page):
    """Return `text` between the first and the last words of another site's page."""
    words = whole_page.split()
    return f"{' '.join(words[:MARGIN_WORDS])}\n{text}\n{' '.join(words[-MARGIN_WORDS:])}"


def planted_pool(web, count, rng):
    """Return the texts of a pool, and by kind of copy, the pairs of rows that are a page and its copy."""
    texts = texts_in(web / "raw/filtered.jsonl.zst")
    whole_pages = texts_in(web / "raw/whole_pages.jsonl.zst")
    other_words = " ".join(rng.sample(texts, 100)).split()
    originals = rng.sample(range(len(texts)), 2 * count)
    pairs = defaultdict(list)
    for row in originals[:count]:
        pairs["2% of the words edited"].append((row, len(texts)))
        texts.append(edited(texts[row], other_words, rng))
    for row in originals[count:]:
        pairs["A new header and footer"].append((row, len(texts)))
        texts.append(reframed(texts[row], rng.choice(whole_pages)))
    return texts, pairs


def real_pool(web):
    """Return the same for whole pages and their main texts."""
    pages = records_in(web / "raw/whole_pages.jsonl.zst")
    main_texts = records_in(web / "copies/main_content.jsonl.zst")
    row_of_url = {page["url"]: row for row, page in enumerate(pages)}
    numbered = enumerate(main_texts, len(pages))
    pairs = [(row_of_url[main["url"]], row) for row, main in numbered if main["url"] in row_of_url]
    return [record["text"] for record in pages + main_texts], {"A page and its main text": pairs}


def runs_of(text):
    """Return the set of a text's runs of words, without case or punctuation. A shorter text is one run."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    words = re.findall(r"[^\W_]+", re.sub("['’]", "", folded))
    return {" ".join(words[at : at + RUN_WORDS]) for at in range(max(len(words) - RUN_WORDS + 1, 1))}


def copied_shares(texts, dropped, others):
    """Return how much of a copy each of the rows `dropped` is of the rows `others`, by brute force.

    That is the share of its runs that are in any of the others, or if it is more, the share that it holds of
    one other row that has at least a quarter as many runs.
    """
    dropped_runs = {row: runs_of(texts[row]) for row in dropped}
    holders = {run: [] for runs in dropped_runs.values() for run in runs}
    sizes = {}
    for other in others:
        runs = runs_of(texts[other])
        sizes[other] = len(runs)
        for run in runs & holders.keys():
            holders[run].append(other)
    shares = []
    for row, runs in dropped_runs.items():
        elsewhere = [[other for other in holders[run] if other != row] for run in runs]
        shared = Counter(other for rows in elsewhere for other in rows)
        held = [count / sizes[other] for other, count in shared.items() if 4 * sizes[other] >= len(runs)]
        shares.append(max([sum(map(bool, elsewhere)) / len(runs), *held]))
    return shares


def with_dsir(pool, out):
    """Return the rows that dsir keeps, and those that its log names as better than a dropped one."""
    kept = allowed_rows(pool, out, target=UNRELATED_TARGET, decontaminate=False)
    log = out / "duplicates.log"
    lines = log.read_bytes().splitlines() if log.exists() else []
    return kept, {json.loads(line)["shared_with"]["row"] for line in lines}


def with_minhash(pool, out):
    return rows_that_minhash_keeps(pool, out), set()


def show(options, folder):
    """Print how many pairs keep both rows, how many drops are copies, and each tool's speed."""
    pools = {
        "planted": planted_pool(options.web, options.copies, random.Random(options.seed)),
        "real": real_pool(options.web),
    }
    tools = {"dsir select": with_dsir, "datatrove's MinHash": with_minhash}
    small = write_texts(folder / "small.jsonl", pools["planted"][0][:100] * 2)
    recall = []
    precision = []
    for number, (tool, deduplicate) in enumerate(tools.items()):
        deduplicate(small, folder / f"small{number}")  # so that no import or compiling is timed
        for name, (texts, pairs_by_kind) in pools.items():
            pool = write_texts(folder / f"{name}.jsonl", texts)
            start = time.perf_counter()
            kept, better = deduplicate(pool, folder / f"{name}{number}")
            speed = pool.stat().st_size / (time.perf_counter() - start) / 1e6
            for kind, pairs in pairs_by_kind.items():
                rows_kept = Counter((first in kept) + (second in kept) for first, second in pairs)
                shares = [percent(rows_kept[count], len(pairs)) for count in (2, 1, 0)]
                recall.append([f"{kind}: {tool}", f"{len(pairs):,}", *shares])
            copied = copied_shares(texts, set(range(len(texts))) - kept, kept | better)
            shares = [percent(sum(share > level for share in copied), len(copied)) for level in LEVELS]
            precision.append(
                [f"{name}: {tool}", f"{len(texts):,}", f"{len(copied):,}", *shares, rounded(speed)]
            )
    print_table(
        "Pairs, by how many of their rows are kept",
        ["Copy", "Pairs", "Both", "One", "Neither"],
        sorted(recall),
    )
    levels = [f"Copies, at {level:.0%}" for level in LEVELS]
    print_table(
        "Drops that are copies by brute force. dsir's speed is of a whole selection, on one worker",
        ["Pool", "Rows", "Dropped", *levels, "MB/s"],
        sorted(precision),
    )
