"""A trainer's tokenizer, from a tokenizer.json, a folder with one, or a model on the Hugging Face Hub."""

import hashlib
import json
import os
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from dsir.batch import Batch
from dsir.errors import DsirError, UsageError, needs_extra, some_of
from dsir.features.hashing import digest_to_uniform, digests
from dsir.features.ngrams import Features
from dsir.features.subwords import Tokens
from dsir.sampling import lowest_keys
from dsir.simd.jit import Floats, Integers
from dsir.stores.client import is_url
from dsir.stores.url import AnyPath, strip_file_scheme, to_path
from dsir.tokens.definition import for_plain_text, special_tokens_of, vocabulary_of
from dsir.tokens.encoders import TOKENIZERS, Encoded, encoder, fastest_library

DEFINITION_FILE = "tokenizer.json"
NO_TOKEN = -1
_CONFIG_FILE = "tokenizer_config.json"
# For a tokenizer whose config names no end-of-text token, as GPT-2's does not.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|eos|>", "<eot>", "[SEP]")
_RATIO_SAMPLE_BYTES = 4 << 20
_MAX_TEXT_CHARS = 100_000  # of a sampled text, or of a piece of a proxy's training text


class Tokenizer:
    """Encodes texts whole, and without special tokens: none is added, and none is found in a text.

    It can be pickled, so a worker needs neither the file nor the Hub. `eos_token` names the end-of-text
    token, if that is not the tokenizer's own.
    """

    def __init__(self, name: str | os.PathLike[str], eos_token: str | None = None) -> None:
        if find_spec(TOKENIZERS) is None:
            raise DsirError(needs_extra("--tokenizer", "tokenizers"))
        given = strip_file_scheme(os.fspath(name))
        is_path = is_url(given) or os.path.exists(given) or given.endswith(".json")
        self.name = os.path.abspath(given) if is_path and not is_url(given) else given
        try:
            stored, config = _read_files(to_path(given)) if is_path else _read_from_hub(given)
            definition = json.loads(stored)
            ids = vocabulary_of(definition)
            self._special_tokens = special_tokens_of(definition)
            self.eos_token = eos_token or _end_of_text(json.loads(config), self._special_tokens)
            hidden = dict.fromkeys(filter(None, [*self._special_tokens, self.eos_token]))
            added = [token["content"] for token in definition.get("added_tokens", ())]
            self._definition = json.dumps(for_plain_text(definition, hidden))
            self.library = fastest_library(self._definition, added)
        except Exception as error:  # the libraries and the Hub's client have no narrower class in common
            problem = f"it has no {error}" if isinstance(error, KeyError) else str(error).strip()
            first_line = problem.partition("\n")[0]
            raise DsirError(
                f"--tokenizer {given} could not be loaded: {first_line}\n"
                "Name a tokenizer.json, a folder that has one, or a model on the Hugging Face Hub."
            ) from error
        self.identity = hashlib.sha256(stored).hexdigest()
        self.size = max(ids.values()) + 1
        self.eos_id = ids.get(self.eos_token or "", NO_TOKEN)

    def check_end_of_text(self) -> None:
        """Raise unless there is an end-of-text token, which counting does not need."""
        if self.eos_id == NO_TOKEN:
            problem = f"has no token {self.eos_token}" if self.eos_token else "names no end-of-text token"
            known = (
                f" Its special tokens are {some_of(self._special_tokens, 8)}." if self._special_tokens else ""
            )
            raise UsageError(f"{self.name} {problem}. Name one of its tokens with --eos-token.{known}")

    def encode_batch(self, texts: Batch) -> Encoded:
        """Return the tokens of some texts. Any thread may call this."""
        if not len(texts):
            return Encoded.of([])
        return _kept_encoder(self.library, self._definition)(texts)

    def count(self, texts: Batch) -> Integers:
        """Return the number of tokens in each text."""
        return self.encode_batch(texts).lengths

    def encode(self, text: str) -> Tokens:
        """Return the tokens of a proxy's training text, which is encoded in pieces to save memory."""
        pieces = (text[at : at + _MAX_TEXT_CHARS] for at in range(0, len(text), _MAX_TEXT_CHARS))
        return self.encode_batch(Batch.of(pieces)).ids.astype(np.int32)

    def ratio(self, batch: Batch, features: Features, weights: Floats | None = None) -> float:
        """Estimate the subwords for each token of `features` in weighted texts, from a priority sample."""
        if not len(batch):
            return 1.0
        weights = np.ones(len(batch)) if weights is None else weights
        keys = digest_to_uniform(digests(batch)[:, 0]) / np.maximum(weights, 1e-100)
        rows = lowest_keys(keys, np.minimum(batch.sizes, _MAX_TEXT_CHARS), _RATIO_SAMPLE_BYTES)
        if len(rows) < len(batch):
            weights = np.maximum(weights, 1 / keys[rows[-1]])
        texts = Batch.of(batch[row][:_MAX_TEXT_CHARS] for row in rows)
        tokens = features.extract(texts).tokens
        scale = weights[rows] * batch.sizes[rows] / np.maximum(texts.sizes, 1)
        subwords = float((scale * self.count(texts)).sum())
        return subwords / float((scale * tokens).sum()) if subwords and tokens.any() else 1.0


# A Ray worker gets a new copy of the tokenizer with each pass, and keeps its encoder.
_kept_encoder = lru_cache(maxsize=1)(encoder)


def _read_files(path: AnyPath) -> tuple[bytes, bytes]:
    """Return the contents of a tokenizer.json, and of the config that belongs to it."""
    if not (path.is_file() or path.name.endswith(".json")):
        path /= DEFINITION_FILE
    config = path.with_name(_CONFIG_FILE)
    has_config = path.name == DEFINITION_FILE and config.is_file()
    return path.read_bytes(), config.read_bytes() if has_config else b"{}"


def _read_from_hub(name: str) -> tuple[bytes, bytes]:
    """Return the same for a model on the Hub, through the Hub's cache."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    stored = Path(hf_hub_download(name, DEFINITION_FILE)).read_bytes()
    try:
        return stored, Path(hf_hub_download(name, _CONFIG_FILE)).read_bytes()
    except EntryNotFoundError:
        return stored, b"{}"


def _end_of_text(config: dict[str, object], special_tokens: list[str]) -> str | None:
    """Return the end-of-text token that a tokenizer's config names, or else a special token that is one."""
    named = config.get("eos_token")
    if isinstance(named, dict):
        named = named.get("content")
    if isinstance(named, str):
        return named
    return next((token for token in _USUAL_ENDS if token in special_tokens), None)
