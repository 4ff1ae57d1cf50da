"""The rules that quality.py sets against dsir's. Each gives every pool row a key; the highest are taken."""

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from dsir.batch import Batch
from dsir.features.ngrams import Features

NEGATIVES = 3_000  # random pool rows, which the classifiers learn to tell from the target
BETR_POSITIVES = 0.1  # the share of the ranked rows that BETR's classifier learns to tell from the rest


def random(pool, target, seed, scratch):
    return np.random.default_rng(seed).random(len(pool))


def _negatives(pool, target, seed):
    """Random pool rows. If the target's are far shorter, passages as long as those, or length would tell."""
    rng = np.random.default_rng(3 * seed + 1)
    rows = [pool[row] for row in rng.permutation(len(pool))[:NEGATIVES]]
    lengths = [len(text) for text in target]
    if 3 * np.median(lengths) > np.median([len(text) for text in rows]):
        return rows
    passages = []
    for text, length in zip(rows, rng.choice(lengths, len(rows)), strict=True):
        start = rng.integers(max(len(text) - length, 0) + 1)
        passages.append(text[start : start + length])
    return passages


def _ngram_vectors(texts):
    """The n-grams that `match` sees, log-scaled and L2-normalised."""
    features = Features(buckets=1 << 16)
    walked = features.extract(Batch.of(texts), listing=True)
    ones = np.ones(len(walked.listed), np.float32)
    x = sparse.csr_matrix((ones, walked.listed, walked.bounds), (len(texts), features.buckets))
    x.sum_duplicates()
    return normalize(x.log1p())


def _classifier(x, labels):
    return LogisticRegression(C=10, class_weight="balanced", max_iter=500).fit(x, labels)


def logistic(pool, target, seed, scratch):
    """A classifier of the target against random pool rows."""
    negatives = _negatives(pool, target, seed)
    labels = np.repeat([False, True], [len(negatives), len(target)])
    return _classifier(_ngram_vectors([*negatives, *target]), labels).decision_function(_ngram_vectors(pool))


def fasttext(pool, target, seed, scratch):
    """With word bigrams, and the target repeated to balance the classes."""
    import fasttext

    def line(text):
        return " ".join(text.lower().split())

    negatives = [f"__label__pool {line(text)}\n" for text in _negatives(pool, target, seed)]
    positives = [f"__label__target {line(text)}\n" for text in target]
    examples = negatives + positives * max(len(negatives) // len(positives), 1)
    np.random.default_rng(3 * seed + 2).shuffle(examples)
    training = scratch / "training.txt"
    training.write_text("".join(examples), "utf-8")
    model = fasttext.train_supervised(str(training), wordNgrams=2, lr=0.5, thread=1, verbose=0)
    # Its probabilities round to 0 and 1, so rank by the logit itself.
    output = model.get_output_matrix()
    direction = output[model.get_label_id("__label__target")] - output[model.get_label_id("__label__pool")]
    return np.array([model.get_sentence_vector(line(text)) @ direction for text in pool])


def betr(pool, target, seed, scratch):
    """Mizrahi et al. (2025), with TF-IDF vectors for embeddings, and the whole pool as the ranked sample.

    Each example ranks the rows by their cosine with it. A row keeps its best rank, and its cosine breaks
    ties.
    """
    vectorizer = TfidfVectorizer(sublinear_tf=True, min_df=2, dtype=np.float32)
    rows = vectorizer.fit_transform(pool)
    best = np.full(len(pool), np.inf)
    for start in range(0, len(target), 256):
        cosines = (vectorizer.transform(target[start : start + 256]) @ rows.T).toarray()
        ranks = np.argsort(np.argsort(-cosines))
        best = np.minimum(best, (ranks - cosines / 2).min(axis=0))
    x = _ngram_vectors(pool)
    return _classifier(x, best <= np.quantile(best, BETR_POSITIVES)).decision_function(x)
