"""Frozen configs, and what is derived from their fields: a run's recorded settings, and cache keys.

Each field of a command's config, and of its sections, is declared with `setting`, `input_files`, `section` or
`unrecorded`. The declaration gives the field's stored name, so renaming the field changes no file. A field
without a declaration is an error, so no option can be left out by accident.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import MISSING, field, fields, is_dataclass
from typing import Any

import numpy as np

from dsir.runtime.ledger import JsonObject, digest

# The keyword arguments of a public function, by name, before they are checked.
Options = Mapping[str, Any]
Encoder = Callable[[Any], Any]


def setting(key: str, *, omit: Any = MISSING, encode: Encoder = lambda value: value) -> Any:
    """Declare a field that is recorded as `settings[key] = encode(value)`, unless its value is `omit`.

    A new option should `omit` its default, so that runs that were finished without the option stay valid.
    """

    def add(record: JsonObject, value: Any) -> None:
        if omit is MISSING or value != omit:
            record["settings"][key] = encode(value)

    return field(metadata={"add": add})


def input_files(key: str, encode: Encoder = lambda value: value) -> Any:
    """Declare a field that is recorded as `inputs[key] = encode(value)`, unless it is None or empty."""

    def add(record: JsonObject, value: Any) -> None:
        if value:
            record["inputs"][key] = encode(value)

    return field(metadata={"add": add})


def section() -> Any:
    """Declare a field that holds another config, or a dict of settings, to be recorded in line."""
    return field(metadata={"add": _add_section})


def unrecorded() -> Any:
    """Declare a field that cannot change the result, or that follows from the recorded fields."""
    return field(metadata={"add": lambda record, value: None})


def record_of(*configs: Any) -> JsonObject:
    """Return the `settings` and `inputs` of some configs, as run.json and manifest.json store them."""
    record: JsonObject = {"settings": {}, "inputs": {}}
    for config in configs:
        _add_section(record, config)
    return record


def cache_key(*values: object) -> str:
    """Return a ledger key that depends on all of `values`.

    A dataclass counts by its class's `name`, if the class has one, and by its fields' values in order. Field
    names do not count. An object with an `identity`, such as a file, counts by that alone.
    """
    return digest(*values, as_json=_as_json)


def _add_section(record: JsonObject, config: Any) -> None:
    if isinstance(config, Mapping):
        record["settings"] |= config
        return
    for declared in fields(config):
        if "add" not in declared.metadata:
            raise TypeError(f"{type(config).__name__}.{declared.name} does not say how it is recorded")
        declared.metadata["add"](record, getattr(config, declared.name))


def _as_json(value: Any) -> Any:
    if hasattr(value, "identity"):
        return value.identity
    if isinstance(value, np.ndarray):
        return hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).hexdigest()
    if isinstance(value, np.generic):
        return value.item()
    if not is_dataclass(value):
        raise TypeError(f"a {type(value).__name__} cannot be part of a cache key")
    values = [getattr(value, declared.name) for declared in fields(value)]
    name = getattr(type(value), "name", None)
    return [name, *values] if isinstance(name, str) else values
