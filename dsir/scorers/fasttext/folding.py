"""Folding a fastText model's two layers into the fewest numbers that one label's probability needs.

fastText averages the input rows of a text's features, and multiplies that by its output matrix. Both steps
are linear, so the product can be taken once, for each row. The results are *margins*: each is the log-odds
of the label in one contest, which is against another label under the softmax loss, at a node on the label's
path under hierarchical softmax, and against its absence otherwise.
"""

from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from dsir.batch import Batch
from dsir.scorers.fasttext.file import FastTextFile, Float32s
from dsir.scorers.fasttext.table import FastTextTable
from dsir.simd.jit import Floats

_PIECE_NUMBERS = 1 << 20  # how much of the input matrix is held at once


def fold(model: FastTextFile, label: int) -> tuple[FastTextTable, Floats | None]:
    """Return the table for a label, and the matrix that turns the mean of its rows into margins.

    The matrix is None if the table has the margins themselves, as it does unless they outnumber the
    dimensions.
    """
    to_margins = _margin_vectors(model, label).T.copy()
    if to_margins.shape[1] <= model.settings.dimensions:
        return _table(model, to_margins), None
    return _table(model, None), to_margins


def _margin_vectors(model: FastTextFile, label: int) -> Floats:
    """Return the vectors whose products with a text's mean row are the margins, as margins × dimensions."""
    output = model.output.rows(0, len(model.labels)).astype(np.float64)
    if model.settings.loss == "softmax":
        differences: Floats = output[label] - np.delete(output, label, axis=0)
        return differences
    if model.settings.loss == "hs":
        nodes, signs = _huffman_path(model.label_counts, label)
        return output[nodes] * np.array(signs, np.float64)[:, None]
    return output[[label]]


def _huffman_path(counts: list[int], label: int) -> tuple[list[int], list[int]]:
    """Return the inner nodes above a label, and for each 1 if the path takes its second child, or else -1.

    The file does not hold the tree, so it is rebuilt as fastText builds it. Labels are in falling order of
    count, and on a tie an inner node is merged before a label.
    """
    labels = len(counts)
    totals = list(counts)  # of the labels, and then of the inner nodes
    next_label = labels - 1
    next_inner = labels
    on_path = label
    nodes = []
    signs = []
    for node in range(labels - 1):
        children = []
        for _ in range(2):
            if next_label >= 0 and (next_inner == len(totals) or totals[next_label] < totals[next_inner]):
                children.append(next_label)
                next_label -= 1
            else:
                children.append(next_inner)
                next_inner += 1
        totals.append(sum(totals[child] for child in children))
        if on_path in children:
            nodes.append(node)
            signs.append(2 * children.index(on_path) - 1)
            on_path = labels + node
    return nodes, signs


def _table(model: FastTextFile, projection: Floats | None) -> FastTextTable:
    settings = model.settings
    word_count = len(model.words)
    has_characters = settings.max_chars >= max(settings.min_chars, 1)
    has_buckets = settings.buckets > 0 and (has_characters or settings.word_ngrams > 1)
    weights = _read_weights(model, model.input.shape[0] if has_buckets else word_count, projection)
    kept_buckets = None
    if has_buckets and model.kept_buckets is not None:
        kept_buckets = np.sort(model.kept_buckets)
        weights[word_count:] = weights[word_count + np.argsort(model.kept_buckets)]
    table = FastTextTable(
        dictionary=Batch.of_bytes(model.words + model.labels),
        word_features=np.ones(word_count, np.uint32),
        weights=weights,
        buckets=settings.buckets if has_buckets else 0,
        kept_buckets=kept_buckets,
        word_ngrams=settings.word_ngrams if has_buckets else 1,
        min_chars=settings.min_chars,
        max_chars=settings.max_chars if has_buckets and has_characters else 0,
    )
    if table.max_chars:
        _add_character_ngrams(table)
    return table


def _read_weights(model: FastTextFile, rows: int, projection: Floats | None) -> Float32s:
    """Read the first `rows` of the input matrix, times `projection` if there is one."""
    dimensions = model.settings.dimensions
    weights = np.empty((rows, dimensions if projection is None else projection.shape[1]), np.float32)
    step = max(_PIECE_NUMBERS // dimensions, 1)
    with threadpool_limits(1, "blas"):  # so that the rounding is the same on any number of cores
        for first in range(0, rows, step):
            piece = model.input.rows(first, min(first + step, rows))
            weights[first : first + step] = piece if projection is None else piece @ projection
    return weights


def _add_character_ngrams(table: FastTextTable) -> None:
    """Add to each word's row those of its character n-grams, as a table that knows no words finds them."""
    word_count = table.word_count
    wordless = replace(
        table,
        dictionary=Batch.of([]),
        word_features=table.word_features[:0],
        weights=table.weights[word_count:],
        word_ngrams=1,
    )
    step = max(_PIECE_NUMBERS // max(table.weights.shape[1], 1), 1)
    for first in range(0, word_count, step):
        words = slice(first, min(first + step, word_count))
        sums, counts = wordless.sums(table.dictionary.take(words), skips_label_prefix=False)
        table.weights[words] += sums
        table.word_features[words] += counts.astype(np.uint32)
