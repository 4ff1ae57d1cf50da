"""A tokenizer.json, changed so that it encodes any text as text."""

import secrets
from collections.abc import Collection
from typing import Any

Definition = dict[str, Any]


def vocabulary_of(definition: Definition) -> dict[str, int]:
    """Return the id of every token, the added ones included."""
    listed = definition["model"]["vocab"]
    ids = dict(listed) if isinstance(listed, dict) else {entry[0]: k for k, entry in enumerate(listed)}
    return ids | {token["content"]: token["id"] for token in definition.get("added_tokens", ())}


def special_tokens_of(definition: Definition) -> list[str]:
    """Return the added tokens that are marked as special."""
    return [token["content"] for token in definition.get("added_tokens", ()) if token.get("special")]


def for_plain_text(definition: Definition, special_tokens: Collection[str]) -> Definition:
    """Return a definition with the same ids, which adds, cuts and drops nothing, and finds no special token.

    Each special token gets a random spelling, which no text has. The `tokenizers` setting
    `encode_special_tokens` is not enough, since a Unigram model such as T5's has them among its own pieces.
    """
    secret = secrets.token_hex(16)
    # A single character keeps its token, since there is no other way to spell it.
    names = {token: f"<{secret}|{k}>" for k, token in enumerate(special_tokens) if len(token) > 1}
    model = dict(definition["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(token, token): number for token, number in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [merge for merge in model["merges"] if not _involves(merge, names)]
        model["dropout"] = None
    added = [
        token | {"content": names.get(token["content"], token["content"])}
        for token in definition.get("added_tokens", ())
    ]
    unused = dict.fromkeys(["post_processor", "padding", "truncation"])
    return definition | unused | {"model": model, "added_tokens": added}


def _involves(merge: str | list[str], tokens: Collection[str]) -> bool:
    """Return whether a byte-pair merge takes or gives one of `tokens`."""
    left, right = merge.split(" ", 1) if isinstance(merge, str) else merge
    return left in tokens or right in tokens or left + right in tokens
