"""The other tools of speed.py and tokens.py, each run in a process of its own.

    python contenders.py NAME POOL TARGET SCRATCH

It prints the seconds that the work took. POOL is a file, or a folder of files. Imports and any training are
not timed, which favours them: dsir's figures include both.
"""

import json
import os
import sys
import time
from collections import deque
from itertools import islice
from pathlib import Path

BUFFER_BYTES = 1 << 20
THRESHOLD_ROWS = 2_000  # that are scored to find the classifier's threshold


def files_in(pool):
    return sorted(pool.iterdir()) if pool.is_dir() else [pool]


def texts(pool):
    from xopen import xopen

    for path in files_in(pool):
        with xopen(path, encoding="utf-8", threads=0) as file:
            for line in file:
                yield json.loads(line)["text"]


def data_selection(pool, target, scratch):
    from data_selection import HashedNgramDSIR

    rows = sum(1 for _ in texts(pool))
    files = list(map(str, files_in(pool)))
    selector = HashedNgramDSIR(files, [str(target)], str(scratch / "cache"), num_proc=1)

    def work():
        selector.fit_importance_estimator("auto")
        selector.compute_importance_weights()
        selector.resample(str(scratch / "selected"), rows // 10, str(scratch / "resampling"))

    return work


def hashing_vectorizer(pool, target, scratch):
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(token_pattern=r"\w+|[^\w\s]+", ngram_range=(1, 2), n_features=10_000)
    return lambda: vectorizer.transform(texts(pool))


def trained_fasttext(pool, target, scratch):
    import fasttext

    examples = [("target", text) for text in texts(target)]
    examples += [("pool", text) for text in islice(texts(pool), len(examples))]
    training = scratch / "training.txt"
    training.write_text(
        "".join(f"__label__{label} {' '.join(text.split())}\n" for label, text in examples), "utf-8"
    )
    return fasttext.train_supervised(str(training), wordNgrams=2, thread=1, verbose=0)


def fasttext_classifier(pool, target, scratch):
    model = trained_fasttext(pool, target, scratch)
    return lambda: [model.predict(text.replace("\n", " ")) for text in texts(pool)]


def datatrove_pipeline(pool, target, scratch):
    """Keep the tenth of the text that fastText rates highest, and drop the copies in it by MinHash.

    The steps are chained as an executor chains them, without its fixed costs. Loading the classifier is not
    timed, and nothing looks for leaks.
    """
    os.environ["HF_ASSETS_CACHE"] = str(scratch / "assets")  # the filter copies its model there
    import numpy as np
    from datatrove.pipeline.filters import FastTextClassifierFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter
    from hygiene_peers import MinHash

    minhash = MinHash(scratch)
    model_file = str(scratch / "model.bin")
    trained_fasttext(pool, target, scratch).save_model(model_file)
    classifier = FastTextClassifierFilter(model_file, keep_labels=("target", 0), newline_replacement=" ")
    scores = []
    lengths = []
    for text in islice(texts(pool), THRESHOLD_ROWS):
        labels, chances = classifier.model.predict(text.strip().replace("\n", " "), k=-1)
        scores.append(chances[labels.index("__label__target")])
        lengths.append(len(text))
    threshold = np.quantile(scores, 0.9, weights=lengths, method="inverted_cdf")
    classifier.keep_labels = [("target", threshold)]

    def written(documents, folder):
        return JsonlWriter(str(scratch / folder), compression=None).run(documents)

    def work():
        kept = classifier.run(JsonlReader(str(pool)).run())
        minhash.find_copies(written(kept, "kept"))
        distinct = minhash.without_copies(JsonlReader(str(scratch / "kept")).run())
        deque(written(distinct, "selected"), maxlen=0)

    return work


def polars_text(pool, target, scratch):
    """Only read the text column, on one thread. A file at a time, so that memory is bounded."""
    os.environ["POLARS_MAX_THREADS"] = "1"
    import polars

    def work():
        for path in files_in(pool):
            if path.suffix == ".parquet":
                polars.read_parquet(path, columns=["text"])
            else:
                polars.read_ndjson(path, schema={"text": polars.String})

    return work


def datatrove_tokens(pool, target, scratch, tokenizer):
    """Read and tokenize, without the shuffle that datatrove does by default."""
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer

    step = DocumentTokenizer(str(scratch), str(tokenizer), eos_token="<|endoftext|>", shuffle_documents=False)
    return lambda: step.run(JsonlReader(str(pool)).run())


def decompression(pool, target, scratch):
    """Only unpack, into one buffer, with the fastest of the libraries that dsir depends on."""
    import lzma

    import zstandard
    from isal import igzip

    openers = {".zst": zstandard.open, ".gz": igzip.open, ".xz": lzma.open}
    buffer = bytearray(BUFFER_BYTES)

    def work():
        for path in files_in(pool):
            with openers[path.suffix](path, "rb") as file:
                while file.readinto(buffer):
                    pass

    return work


if __name__ == "__main__":
    job = globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
    start = time.perf_counter()
    job()
    print(time.perf_counter() - start)
