"""The other tools of speed.py, each run in a process of its own. Prints the seconds that its work took.

    python contenders.py NAME POOL TARGET SCRATCH

Imports and any training are not timed, which favours them: dsir's figures include both.
"""

import json
import sys
import time
from itertools import islice
from pathlib import Path

PIECE_BYTES = 8 << 20


def texts(path):
    with open(path, encoding="utf-8") as file:
        for line in file:
            yield json.loads(line)["text"]


def data_selection(pool, target, scratch):
    from data_selection import HashedNgramDSIR

    rows = sum(1 for _ in texts(pool))
    selector = HashedNgramDSIR([str(pool)], [str(target)], str(scratch / "cache"), num_proc=1)

    def work():
        selector.fit_importance_estimator("auto")
        selector.compute_importance_weights()
        selector.resample(str(scratch / "selected"), rows // 10, str(scratch / "resampling"))

    return work


def hashing_vectorizer(pool, target, scratch):
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(token_pattern=r"\w+|[^\w\s]+", ngram_range=(1, 2), n_features=10_000)
    return lambda: vectorizer.transform(texts(pool))


def fasttext_classifier(pool, target, scratch):
    import fasttext

    examples = [("target", text) for text in texts(target)]
    examples += [("pool", text) for text in islice(texts(pool), len(examples))]
    training = scratch / "training.txt"
    training.write_text(
        "".join(f"__label__{label} {' '.join(text.split())}\n" for label, text in examples), "utf-8"
    )
    model = fasttext.train_supervised(str(training), wordNgrams=2, thread=1, verbose=0)
    return lambda: [model.predict(text.replace("\n", " ")) for text in texts(pool)]


def gigatoken_bpe(pool, target, scratch, installed):
    """In pieces, since it keeps every token in memory. The vocabulary comes from the Hugging Face Hub."""
    sys.path.append(str(installed))
    import gigatoken
    from huggingface_hub import hf_hub_download

    tokenizer, pieces = gigatoken.Tokenizer(hf_hub_download("openai-community/gpt2", "tokenizer.json")), []
    with open(pool, "rb") as file:
        while lines := file.readlines(PIECE_BYTES):
            pieces.append(scratch / f"{len(pieces)}.jsonl")
            pieces[-1].write_bytes(b"".join(lines))
    return lambda: [len(tokenizer.encode_files(gigatoken.JsonlFileSource([piece]))) for piece in pieces]


def decompression(pool, target, scratch):
    from xopen import xopen

    def work():
        with xopen(pool, "rb", threads=0) as file:
            block = bytearray(2 << 20)
            while file.readinto(block):
                pass

    return work


if __name__ == "__main__":
    job = globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
    start = time.perf_counter()
    job()
    print(time.perf_counter() - start)
