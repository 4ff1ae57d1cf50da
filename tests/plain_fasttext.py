"""A fastText classifier in plain Python, which predicts slowly and writes fastText's file."""

import math
import struct
from dataclasses import dataclass
from functools import reduce

import numpy as np

LOSS_CODES = {"hs": 1, "ns": 2, "softmax": 3, "ova": 4}


def fnv(data):
    signed = np.frombuffer(data, np.int8).tolist()
    return reduce(lambda state, byte: (state ^ byte) * 16777619 % 2**32, signed, 2166136261)


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@dataclass
class PlainModel:
    """A classifier with both its layers, which predicts one feature at a time and writes fastText's file."""

    words: list
    labels: list
    input: np.ndarray
    output: np.ndarray
    loss: str = "softmax"
    word_ngrams: int = 1
    minn: int = 0
    maxn: int = 0

    @property
    def buckets(self):
        return len(self.input) - len(self.words)

    def save(self, path, kind=3, version=12):
        options = self.word_ngrams, LOSS_CODES[self.loss], kind, self.buckets, self.minn, self.maxn
        data = struct.pack("<14id", 793712314, version, self.input.shape[1], 5, 5, 1, 5, *options, 100, 1e-4)
        data += struct.pack("<3i2q", len(self.words + self.labels), len(self.words), len(self.labels), 99, -1)
        for is_label, names in enumerate([self.words, self.labels]):
            for k, name in enumerate(names):
                # The tree of such counts is a chain, in which label k is k + 1 steps from the root.
                count = 3 ** max(len(self.labels) - k, 0) if self.loss == "hs" else 1
                data += name.encode(errors="surrogateescape") + struct.pack("<xqb", count, is_label)
        for matrix in (self.input, self.output):
            data += struct.pack("<?2q", False, *matrix.shape) + matrix.astype("<f4").tobytes()
        path.write_bytes(data)
        return path

    def rows(self, text):
        rows = []
        hashes = []
        for token in [*text.translate(dict.fromkeys(b"\0\t\n\v\f\r", " ")).split(" "), "</s>"]:
            if (
                not token
                or token in self.labels
                or (token.startswith("__label__") and token not in self.words)
            ):
                continue
            hashes.append(int(np.uint32(fnv(token.encode())).view(np.int32)))
            if token in self.words:
                rows.append(self.words.index(token))
            if token == "</s>":
                break
            marked = f"<{token}>"
            for start in range(len(marked)):
                for stop in range(start + max(self.minn, 1), min(start + self.maxn, len(marked)) + 1):
                    if stop > 1 and start < len(marked) - 1:
                        rows.append(len(self.words) + fnv(marked[start:stop].encode()) % self.buckets)
        for length in range(2, self.word_ngrams + 1):
            for start in range(len(hashes) - length + 1):
                chain = reduce(lambda chain, value: chain * 116049371 + value, hashes[start : start + length])
                rows.append(len(self.words) + chain % 2**64 % self.buckets)
        return rows

    def probability(self, text, label):
        if not (rows := self.rows(text)):
            return 0
        outputs = self.output @ self.input[rows].mean(axis=0)
        if self.loss == "softmax":
            return np.exp(outputs[label]) / np.exp(outputs).sum()
        if self.loss == "hs":
            from_root = outputs[:-1][::-1]
            turns = [*-from_root[:label], *from_root[label : label + 1]]
            return math.prod(sigmoid(turn) + 1e-5 for turn in turns)
        if abs(outputs[label]) > 8:
            return float(outputs[label] > 0)
        return sigmoid(int((outputs[label] + 8) * 32) / 32 - 8)


def one_dimension(word_values, loss="softmax", labels=("__label__yes", "__label__no")):
    """A model in which the first label's log-odds are the mean of the values of a text's words."""
    output = np.eye(len(labels), 1)
    return PlainModel(
        list(word_values), list(labels), np.array([*word_values.values()])[:, None], output, loss
    )
