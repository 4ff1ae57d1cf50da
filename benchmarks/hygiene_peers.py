"""The other tools of hygiene.py: allenai/decon for leaks, and datatrove's MinHash for copies."""

import json
import subprocess
import tempfile
from itertools import count
from pathlib import Path

from hygiene_files import write_records

# By default decon looks at every tenth token, and leaves out examples of under 20 tokens.
DECON_SETTINGS = {
    "decon": {},
    "decon, every token and example": {"sample_every_m_tokens": 1, "eval_min_token_length": 0},
}
RUN_DECON = "import decon, json, sys; decon.detect(decon.Config(**json.loads(sys.argv[1])))"


def rows_that_decon_flags(python, pool, records, settings, folder):
    """Return the numbers of the rows that decon finds contaminated.

    `python` is a command that can import decon, and `pool` the only file in its folder. `records` has the
    examples of each benchmark, with a `question` and perhaps an `answer`.
    """
    work = Path(tempfile.mkdtemp(dir=folder))
    ids = count(1)  # decon confuses examples with one id, even in different files
    for benchmark, examples in records.items():
        numbered = [
            example | {"eval_key": benchmark, "split": "test", "eval_instance_index": k, "doc_id": next(ids)}
            for k, example in enumerate(examples)
        ]
        write_records(work / f"evals/{benchmark}.jsonl", numbered)
    folders = {"training_dir": pool.parent, "evals_dir": work / "evals", "report_output_dir": work / "report"}
    config = json.dumps(folders | settings, default=str)
    subprocess.run([*python, "-c", RUN_DECON, config], check=True, stdout=subprocess.DEVNULL)
    lines = [line for report in work.glob("report/**/*.jsonl") for line in report.read_bytes().splitlines()]
    return {json.loads(line)["training_line"] for line in lines}


def rows_that_minhash_keeps(pool, work):
    """Return the numbers of the rows that datatrove keeps."""
    from datatrove.data import Document

    def documents():
        with open(pool, "rb") as lines:
            for row, line in enumerate(lines):
                yield Document(json.loads(line)["text"], str(row))

    minhash = MinHash(work)
    minhash.find_copies(documents())
    return {int(document.id) for document in minhash.without_copies(documents())}


class MinHash:
    """datatrove's four MinHash stages, with FineWeb's 14 bands of 8 hashes of 5 words.

    Words are split at white space, which is faster than its usual tokenizer and needs no spaCy.
    """

    def __init__(self, work):
        from datatrove.pipeline.dedup import minhash
        from datatrove.utils.hashing import HashConfig
        from datatrove.utils.logging import logger
        from datatrove.utils.word_tokenizers import WordTokenizer

        class AtWhiteSpace(WordTokenizer):
            word_tokenize = staticmethod(str.split)
            sent_tokenize = None
            span_tokenize = None

        logger.disable("datatrove")
        # Its default hash fails with version 4 of xxhash, which takes no strings.
        config = minhash.MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))
        signatures, buckets, clusters = (str(work / name) for name in ("signatures", "buckets", "clusters"))
        self._bands = config.num_buckets
        self._signatures = minhash.MinhashDedupSignature(signatures, config, language=AtWhiteSpace())
        self._buckets = minhash.MinhashDedupBuckets(signatures, buckets, config=config)
        self._clusters = minhash.MinhashDedupCluster(buckets, clusters, config)
        self._filter = minhash.MinhashDedupFilter(clusters)

    def find_copies(self, documents):
        self._signatures.run(documents)
        for band in range(self._bands):
            self._buckets.run(rank=band, world_size=self._bands)
        self._clusters.run()

    def without_copies(self, documents):
        """Yield the documents to keep, given the same ones as `find_copies` was."""
        return self._filter.run(documents)
