"""Hashes whose values end up in selections, manifests and models, and so may never change."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dsir.batch import Batch
from dsir.features.hashing import digests
from dsir.runtime.ledger import digest
from dsir.sampling import gumbel, uniform


def test_random_numbers_never_change():
    rows = np.array([0, 2**40])
    assert uniform(rows, "shuffle", 0).tolist() == [0.29882067082731945, 0.07402719363837484]
    assert uniform(rows, "sample", 7, 1).tolist() == [0.5385632826090433, 0.02810507648373861]
    assert uniform(rows, "census").tolist() == [0.05441706305343408, 0.17318558640384263]
    # Processors may round a logarithm differently.
    np.testing.assert_allclose(gumbel(np.arange(2), 3, 1), [-1.060403947688872, -0.5680550949945473], 1e-12)


def test_digests_never_change():
    assert digest() == "e718fe8edf8a7c2917cd7444286b7048"
    assert digest("model", 1, 0.5, None, True) == "e16db615a60355968c6d80b695db2eec"
    assert digest({"b": [1, "é"], "a": None}) == "aa0f170af8ee9cbd09494549e775d9b2"


@given(st.lists(st.text(max_size=100), max_size=7))
def test_a_texts_digest_does_not_depend_on_its_neighbours(texts):
    alone = [digests(Batch.of([text]))[0].tolist() for text in texts]
    assert digests(Batch.of(texts)).tolist() == alone
