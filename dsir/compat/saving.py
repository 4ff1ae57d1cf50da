"""An object's attributes in a model file, as JSON and arrays. No code is stored, so opening one runs none."""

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

_FIT = "_dsir_fit"
_FUNCTIONS: dict[str, Any] = {
    "load": default_load_dataset_fn,
    "parse": default_parse_example_fn,
    **TOKENIZERS,
}
_SEQUENCES = {"list": list, "tuple": tuple}


class _NotData(Exception):
    pass


def save(path: AnyPath, script: object, model: SelectionModel | None) -> None:
    stored, left_out, arrays = {}, [], dict[str, Any]()
    for name in sorted(vars(script).keys() - {_FIT}):
        try:
            stored[name] = _packed(vars(script)[name], arrays)
        except (_NotData, RecursionError):
            left_out.append(name)
    arrays[COMPAT] = json.dumps({"attributes": stored, "left_out": left_out})
    with atomic_write(path) as file:
        if model:
            model.save(file, **arrays)
        else:
            np.savez_compressed(file, format_version=FORMAT_VERSION, **arrays)
    if lost := [name for name in left_out if not _is_callback(name)]:
        log.warning("%s holds only plain data and arrays, and so lacks: %s.", path, ", ".join(lost))


def load(
    path: AnyPath,
    script: object,
    excluded: Collection[str],
    of_model: Callable[[SelectionModel, AnyPath], dict[str, Any]],
) -> None:
    """`of_model` gives the attributes for a file of `dsir fit`, which has none."""
    model, attributes, left_out = _read(path)
    attributes = of_model(model, path) if model and not attributes else attributes
    vars(script).update({name: value for name, value in attributes.items() if name not in excluded})
    if "log_diff" in attributes and "log_diff" not in excluded:
        setattr(script, _FIT, model)
    wanted = [name for name in left_out if name not in excluded]
    for name in filter(_is_callback, wanted):
        if getattr(script, name, None) in _FUNCTIONS.values():
            setattr(script, name, _Absent(name, str(path)))
    if lost := [name for name in wanted if not _is_callback(name)]:
        log.warning("%s could not hold these, which stay as they were: %s.", path, ", ".join(lost))


def _read(path: AnyPath) -> tuple[SelectionModel | None, dict[str, Any], list[str]]:
    with opened_model(path) as file:
        with np.load(file, allow_pickle=False) as stored:
            arrays = {name: stored[name] for name in stored if name.startswith(COMPAT)}
            alone = arrays and "header" not in stored and stored["format_version"] == FORMAT_VERSION
        file.seek(0)
        model = None if alone else SelectionModel.read(file, str(path))
        facts = json.loads(str(arrays[COMPAT])) if arrays else {"attributes": {}, "left_out": []}
        return (
            model,
            {name: _unpacked(its, arrays) for name, its in facts["attributes"].items()},
            facts["left_out"],
        )


def _is_callback(name: str) -> bool:
    return name.endswith(("_load_dataset_fn", "_parse_example_fn")) or name == "tokenizer"


@dataclass(frozen=True)
class _Absent:
    """In place of a callback that could not be stored, for which the default would be silently wrong."""

    name: str
    file: str

    def __call__(self, *_: Any) -> Any:
        raise DsirError(
            f"{self.file} was saved with a {self.name} of the script's own, and holds no code.\n"
            f"Give this object the same {self.name} before load, or name it in exclude_keys."
        )


def _packed(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        arrays[key := f"{COMPAT}_{len(arrays)}"] = value
        return {"array" if isinstance(value, np.ndarray) else "scalar": key}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if type(value) in _SEQUENCES.values():
        return {type(value).__name__: [_packed(item, arrays) for item in value]}
    if type(value) is dict:
        return {"dict": [_packed(pair, arrays) for pair in value.items()]}
    for name, function in _FUNCTIONS.items():
        if value is function:
            return {"function": name}
    raise _NotData


def _unpacked(value: Any, arrays: Mapping[str, Any]) -> Any:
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
    return (_SEQUENCES | {"dict": dict})[kind](_unpacked(item, arrays) for item in content)
