"""A selector's attributes in a model file, as JSON and arrays. No code is stored, so loading runs none."""

import json
import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from dsir.compat.examples import default_load_dataset_fn, default_parse_example_fn
from dsir.compat.hashing import TOKENIZERS
from dsir.errors import DsirError
from dsir.runtime.atomic import atomic_write
from dsir.scorers.model import COMPAT, FORMAT_VERSION, SelectionModel, opened_model
from dsir.stores.url import AnyPath

log = logging.getLogger(__name__)

_FIT_ATTRIBUTE = "_dsir_fit"  # stored as the model, and not among the attributes
# The functions that can be stored, by their stored names.
_FUNCTIONS: dict[str, Any] = {"load": default_load_dataset_fn, "parse": default_parse_example_fn} | TOKENIZERS
_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}


def save(path: AnyPath, selector: object, model: SelectionModel | None) -> None:
    """Write the selector's attributes, and its `model` if it has one. Warn of attributes that are lost."""
    attributes = {}
    left_out = []
    arrays: dict[str, Any] = {}
    for name in sorted(vars(selector).keys() - {_FIT_ATTRIBUTE}):
        try:
            attributes[name] = _encode(vars(selector)[name], arrays)
        except (_NotPlainData, RecursionError):
            left_out.append(name)
    arrays[COMPAT] = json.dumps({"attributes": attributes, "left_out": left_out})
    with atomic_write(path) as file:
        if model:
            model.save(file, **arrays)
        else:
            np.savez_compressed(file, format_version=FORMAT_VERSION, **arrays)
    lost = [name for name in left_out if not _is_callback(name)]
    if lost:
        log.warning("%s holds only plain data and arrays, and so lacks: %s.", path, ", ".join(lost))


def load(
    path: AnyPath,
    selector: object,
    excluded: Collection[str],
    attributes_from_model: Callable[[SelectionModel, AnyPath], dict[str, Any]],
) -> None:
    """Set the selector's attributes, except the `excluded`. A file of `dsir fit` has only a model."""
    model, attributes, left_out = _read(path)
    if model and not attributes:
        attributes = attributes_from_model(model, path)
    vars(selector).update({name: value for name, value in attributes.items() if name not in excluded})
    if "log_diff" in attributes and "log_diff" not in excluded:
        setattr(selector, _FIT_ATTRIBUTE, model)
    missing = [name for name in left_out if name not in excluded]
    for name in filter(_is_callback, missing):
        if getattr(selector, name, None) in _FUNCTIONS.values():
            setattr(selector, name, _MissingCallback(name, str(path)))
    lost = [name for name in missing if not _is_callback(name)]
    if lost:
        log.warning("%s could not hold these, which stay as they were: %s.", path, ", ".join(lost))


def _read(path: AnyPath) -> tuple[SelectionModel | None, dict[str, Any], list[str]]:
    """Return the file's model, its attributes, and the names of the attributes that it could not hold."""
    with opened_model(path) as file:
        with np.load(file, allow_pickle=False) as stored:
            arrays = {name: stored[name] for name in stored if name.startswith(COMPAT)}
            no_model = arrays and "header" not in stored and stored["format_version"] <= FORMAT_VERSION
        file.seek(0)
        model = None if no_model else SelectionModel.read(file, str(path))
        if not arrays:
            return model, {}, []
        contents = json.loads(str(arrays[COMPAT]))
        attributes = {name: _decode(value, arrays) for name, value in contents["attributes"].items()}
        return model, attributes, contents["left_out"]


def _is_callback(name: str) -> bool:
    return name.endswith(("_load_dataset_fn", "_parse_example_fn")) or name == "tokenizer"


@dataclass(frozen=True)
class _MissingCallback:
    """Stands in for a callback that could not be stored, since the default would be silently wrong."""

    name: str
    file: str

    def __call__(self, *_: Any) -> Any:
        raise DsirError(
            f"{self.file} was saved with a {self.name} of the script's own, and holds no code.\n"
            f"Give this object the same {self.name} before load, or name it in exclude_keys."
        )


class _NotPlainData(Exception):
    """A value cannot be stored without storing code."""


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    """Return `value` as JSON, where an object's one key names a type. NumPy values are added to `arrays`."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        key = f"{COMPAT}_{len(arrays)}"
        arrays[key] = value
        return {"array" if isinstance(value, np.ndarray) else "scalar": key}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return {"path": str(value)}
    for name, container in _CONTAINERS.items():
        if type(value) is container:
            items = value.items() if container is dict else value
            return {name: [_encode(item, arrays) for item in items]}
    for name, function in _FUNCTIONS.items():
        if value is function:
            return {"function": name}
    raise _NotPlainData


def _decode(value: Any, arrays: Mapping[str, Any]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    match kind:
        case "array":
            return arrays[content]
        case "scalar":
            return arrays[content][()]
        case "path":
            return Path(content)
        case "function":
            return _FUNCTIONS[content]
    return _CONTAINERS[kind](_decode(item, arrays) for item in content)
