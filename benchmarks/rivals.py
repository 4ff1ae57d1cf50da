"""The rules that quality.py sets against dsir's. Each gives every pool row a key; the highest are taken."""

import numpy as np
from scipy import sparse

from dsir.batch import Batch
from dsir.features.ngrams import Features

NEGATIVES = 3_000  # random pool rows, which the classifiers learn to tell from the target


def random(pool, target, scratch):
    return np.random.default_rng(0).random(len(pool))


def _negatives(pool):
    return np.random.default_rng(1).permutation(len(pool))[:NEGATIVES]


def logistic(pool, target, scratch):
    """On the n-grams that `match` sees, log-scaled and L2-normalised."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import normalize

    features = Features(buckets=1 << 16)
    walked = features.extract(Batch.of([*pool, *target]), listing=True)
    ones = np.ones(len(walked.listed), np.float32)
    x = sparse.csr_matrix((ones, walked.listed, walked.bounds), (len(walked.tokens), features.buckets))
    x.sum_duplicates()
    x = normalize(x.log1p())
    rows = np.concatenate([_negatives(pool), len(pool) + np.arange(len(target))])
    model = LogisticRegression(C=10, class_weight="balanced", max_iter=500).fit(x[rows], rows >= len(pool))
    return model.decision_function(x[: len(pool)])


def fasttext(pool, target, scratch):
    """With word bigrams, and the target repeated to balance the classes."""
    import fasttext

    def line(text):
        return " ".join(text.lower().split())

    negatives = [f"__label__pool {line(pool[row])}\n" for row in _negatives(pool)]
    positives = [f"__label__target {line(text)}\n" for text in target]
    examples = negatives + positives * max(len(negatives) // len(positives), 1)
    np.random.default_rng(2).shuffle(examples)
    training = scratch / "training.txt"
    training.write_text("".join(examples), "utf-8")
    model = fasttext.train_supervised(str(training), wordNgrams=2, lr=0.5, thread=1, verbose=0)
    # Its probabilities round to 0 and 1, so rank by the logit itself.
    output = model.get_output_matrix()
    direction = output[model.get_label_id("__label__target")] - output[model.get_label_id("__label__pool")]
    return np.array([model.get_sentence_vector(line(text)) @ direction for text in pool])
