"""A trainer's tokenizer: far too slow for the pool, it encodes samples, and tells its rate against ours."""

import hashlib
import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from dsir.batch import Batch
from dsir.compiled.jit import Floats
from dsir.errors import DsirError, needs_extra
from dsir.features.digests import digests, lots
from dsir.features.ngrams import Features
from dsir.jobs.inputs import PathLike
from dsir.mixture.bpe import Tokens
from dsir.pile import lowest

SAMPLE_BYTES = 4 << 20
_LONGEST = 100_000  # characters of one document


def _whole_texts(loaded: Any) -> tuple[Any, Callable[[list[str]], Any]]:
    """The tokenizer, and how it encodes without limits. transformers holds `tokenizers` below 1.0."""
    if hasattr(loaded, "compile"):
        loaded, limits = loaded.compile(), {"padding": None, "truncation": None}
    else:
        loaded.no_padding()
        loaded.no_truncation()
        limits = {}
    return loaded, partial(loaded.encode_batch, add_special_tokens=False, **limits)


class Tokenizer:
    def __init__(self, name: PathLike) -> None:
        """`name` is a tokenizer.json, a folder that has one, or a model on the Hugging Face Hub."""
        self.name = os.fspath(name)
        try:
            from tokenizers import Tokenizer as Theirs
        except ImportError:
            raise DsirError(needs_extra("--tokenizer", "tokenizers")) from None
        path = Path(name, "tokenizer.json") if os.path.isdir(name) else Path(name)
        local = os.path.exists(name) or path.suffix == ".json"
        try:
            loaded = Theirs.from_file(str(path)) if local else Theirs.from_pretrained(self.name)
            self._theirs, self._encode = _whole_texts(loaded)
        except Exception as error:  # the library and the hub's client have no narrower class in common
            raise DsirError(
                f"--tokenizer {self.name} could not be loaded: {str(error).strip().splitlines()[0]}\n"
                "Name a tokenizer.json, a folder that has one, or a model on the Hugging Face Hub."
            ) from error
        self.identity = hashlib.sha256(path.read_bytes()).hexdigest() if local else self.name

    @cached_property
    def size(self) -> int:
        return int(max(self._theirs.get_vocab().values())) + 1

    def encode(self, text: str) -> Tokens:
        pieces = self._encode([text[at : at + _LONGEST] for at in range(0, len(text), _LONGEST)])
        return np.concatenate([np.array(piece.ids, np.int32) for piece in pieces])

    def ratio(self, batch: Batch, features: Features, weights: Floats | None = None) -> float:
        """Its tokens for each of ours in texts of these weights, from a priority sample of them."""
        weights = np.ones(len(batch)) if weights is None else weights
        keys = lots(digests(batch)[:, 0]) / np.maximum(weights, 1e-100)
        rows = lowest(keys, np.minimum(batch.sizes, _LONGEST), SAMPLE_BYTES)
        if len(rows) < len(batch):
            weights = np.maximum(weights, 1 / keys[rows[-1]])
        texts = [batch[row][:_LONGEST] for row in rows]
        ours = features.walk(Batch.of(texts)).tokens
        scale = weights[rows] * batch.sizes[rows] / np.maximum(Batch.of(texts).sizes, 1)
        theirs = float((scale * list(map(len, self._encode(texts)))).sum())
        return theirs / float((scale * ours).sum()) if theirs and ours.any() else 1.0
