"""A vector for each word, from a frozen Hugging Face model."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsir.errors import DsirError, UsageError, needs_extra

Vectors = NDArray[np.float32]
_MAX_WINDOW = 512
_BATCH_TOKENS = 2048
_UNUSED_WEIGHTS = "pooler.", "decoder."
# A stored parser recognises its encoder by this sentence's mean vector, so the sentence cannot change.
_PROBE = ["This", "sentence", "tells", "one", "encoder", "from", "another", "."]


class Encoder:
    """The model in the folder or Hub repository `name`, read at `layer`.

    The default layer is two thirds of the way up, where syntax is clearest.
    """

    def __init__(self, name: str, layer: int | None) -> None:
        try:
            import torch
            import transformers
        except ImportError:
            raise DsirError(needs_extra("An encoder", "encoders")) from None
        self.name = os.path.abspath(name) if os.path.isdir(name) else name
        with _loading(name, transformers.logging):
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                name, add_prefix_space=True, trust_remote_code=False
            )
            model, loading_info = transformers.AutoModel.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
            # The library makes up what it does not find: random weights, and a tokenizer that knows no word.
            missing = [key for key in loading_info["missing_keys"] if not key.startswith(_UNUSED_WEIGHTS)]
            if missing:
                raise ValueError(f"{len(missing)} of its weights are missing, such as {min(missing)}.")
            if len(self._tokenizer) - len(self._tokenizer.all_special_ids) < 10:
                raise ValueError("it has no tokenizer.")
            depth = model.config.num_hidden_layers
            self._model = model.get_encoder() if model.config.is_encoder_decoder else model
            self._model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
            # RoBERTa's first two positions are not for text.
            positions = getattr(model.config, "max_position_embeddings", 1 << 20) - 2
            self._window = min(self._tokenizer.model_max_length, positions, _MAX_WINDOW)
            self.layer = round(2 * depth / 3) if layer is None else min(layer, depth)
            self.probe: Vectors = self.vectors([_PROBE])[0].mean(axis=0)
        if layer is not None and layer > depth:
            raise UsageError(f"The layer must be from 0 to {depth} for {name}, not {layer}.")

    def vectors(
        self, sentences: Sequence[Sequence[str]], progress: Callable[[int], object] = lambda _: None
    ) -> list[Vectors]:
        """Return each sentence's word vectors, which are the means of the words' subword vectors.

        A long sentence is read in windows that overlap. `progress` gets each batch's number of sentences.
        """
        encoded = self._tokenizer(
            [list(words) for words in sentences],
            is_split_into_words=True,
            truncation=True,
            max_length=self._window,
            stride=self._window // 4,
            return_overflowing_tokens=True,
        )
        windows = encoded["input_ids"]
        sentence_of = encoded["overflow_to_sample_mapping"]
        sums = [np.zeros((len(words), self._model.config.hidden_size), np.float32) for words in sentences]
        counts = [np.zeros((len(words), 1), np.float32) for words in sentences]
        pending = sorted((k for k, ids in enumerate(windows) if ids), key=lambda k: -len(windows[k]))
        while pending:
            batch = pending[: _BATCH_TOKENS // len(windows[pending[0]])]
            del pending[: len(batch)]
            for k, states in zip(batch, self._hidden_states([windows[k] for k in batch]), strict=True):
                for word, state in zip(encoded.word_ids(k), states, strict=False):
                    if word is not None:
                        sums[sentence_of[k]][word] += state
                        counts[sentence_of[k]][word] += 1
            progress(sum(k == 0 or sentence_of[k] != sentence_of[k - 1] for k in batch))
        for total, count in zip(sums, counts, strict=True):
            total /= np.maximum(count, 1)
        return sums

    def _hidden_states(self, windows: list[list[int]]) -> Vectors:
        import torch

        # Pad here, since some tokenizers have no padding token, and some pad on the left.
        tensors = [torch.tensor(window) for window in windows]
        ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1)
        ids = ids.to(self._model.device)
        with torch.inference_mode():
            output = self._model(
                input_ids=ids.clamp(0), attention_mask=(ids >= 0).long(), output_hidden_states=True
            )
        states: Vectors = output.hidden_states[self.layer].cpu().numpy()
        return states


@contextmanager
def _loading(name: str, log: Any) -> Iterator[None]:
    """Turn a failure into a DsirError, and hide the library's loading bar and its list of unused weights.

    The progress of downloads still shows.
    """
    hook = log.set_tqdm_hook(lambda make, arguments, options: make(*arguments, **options | {"disable": True}))
    level = log.get_verbosity()
    log.set_verbosity_error()
    try:
        yield
    except Exception as error:  # the errors of the library and the Hub client share no narrower class
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise DsirError(
            f"The encoder {name} could not be loaded: {reason}\n"
            "Name a text model on the Hugging Face Hub, or a folder that has one with its tokenizer."
        ) from error
    finally:
        log.set_verbosity(level)
        log.set_tqdm_hook(hook)
