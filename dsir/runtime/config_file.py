"""config.yaml: a command's options as a file, which `--config` reads and every run writes.

Values are read as the text that a flag would be given. So YAML cannot turn `no` into false, or `010` into 8.
"""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import yaml

from dsir.errors import DsirError, UsageError, check_format_version
from dsir.runtime.notes import Note, write_note
from dsir.stores.client import is_url
from dsir.stores.redaction import without_secrets
from dsir.stores.url import AnyPath, to_path
from dsir.version import VERSION

FORMAT_VERSION = 1
CONFIG_FILE = "config.yaml"
IN_MEMORY = "(data in memory)"  # stands for a Dataset or a table, which a flag must then replace
FILE_KEYS = ("format_version", "dsir_version", "command", "directory")  # those that are no options

# These say where and how a command runs, or only save work.
_NOT_WRITTEN = {"workers", "executor", "address", "work_dir", "overwrite", "quiet", "device"}
_NOT_WRITTEN |= {"scores", "update", "dry_run"}
_ON_BY_DEFAULT = ("dedupe", "decontaminate")
_PATHS = {"pool", "paths", "selected", "selections", "out", "work_dir", "scores", "weights", "tokenized"}
_PATHS |= {"target", "avoid", "labels", "model", "heldout", "exclude", "compare", "domain"}
_PATHS |= {"train", "dev", "input", "gold"}
_PATHS_OR_HUB_NAMES = ("tokenizer", "encoder")
_NULL = "tag:yaml.org,2002:null"

Value = str | list[str] | dict[str, str | list[str]]


class Entry(NamedTuple):
    """One key of a config file."""

    value: Value
    line: int


def config_note(command: str, options: Mapping[str, Any], name: str = CONFIG_FILE) -> Note:
    """Return the file that repeats a run, given its function's keyword arguments."""
    given = {**options, **options.get("filter_options", {})}
    written = {
        key: _plain(value)
        for key, value in given.items()
        if key not in (*_NOT_WRITTEN, "filter_options")
        and value is not None
        and (value is not False or key in _ON_BY_DEFAULT)
    }
    written |= {key: without_secrets(written[key]) for key in written.keys() & {*_PATHS, "tokenizer"}}
    header = {"format_version": FORMAT_VERSION, "dsir_version": VERSION, "command": command}
    comment = f"# To repeat this run: dsir {command} --config {name}\n"
    if options.get("update"):
        comment = f"# To add new shards: dsir {command} --config {name} --update\n"
    if any(_below(os.getcwd(), key, value) != _below("", key, value) for key, value in written.items()):
        header["directory"] = os.getcwd()
        comment += "# Relative paths begin at `directory`.\n"
    typed = {key: _with_numbers(value) for key, value in written.items() if value != []}
    text = yaml.safe_dump(header | typed, sort_keys=False, allow_unicode=True, width=math.inf)
    return Note(name, comment + text, keeps_edits=False)


def read_config(name: str, command: str) -> dict[str, Entry]:
    """Return the options in the file `name`, with paths that hold from the current folder.

    A key may have dashes for underscores. A key without a value is left out.
    """
    entries = _entries(name)
    about = {key: entries.pop(key) for key in FILE_KEYS if key in entries}
    for key, (value, line) in about.items():
        if not isinstance(value, str) or (key == "format_version" and not value.isdecimal()):
            raise UsageError(f"{name}, line {line}: {key} is not as dsir writes it. Remove the line.")
    texts = {key: str(entry.value) for key, entry in about.items()}
    check_format_version(name, int(texts.get("format_version", FORMAT_VERSION)), FORMAT_VERSION)
    if texts.get("command", command) != command:
        raise UsageError(
            f"{name}, line {about['command'].line}: this file is for `dsir {texts['command']}`, not for "
            f"`dsir {command}`. Run that command, or remove the line."
        )
    directory = ""
    if "directory" in texts:
        folder = "" if is_url(name) else os.path.dirname(name)
        directory = os.path.join(folder, os.path.expanduser(texts["directory"]))
        if os.path.realpath(directory) == os.getcwd():
            directory = ""
    entries = {key: Entry(_below(directory, key, value), line) for key, (value, line) in entries.items()}
    return entries | {key: about[key] for key in about.keys() & {"dsir_version"}}


def write_config_beside(out: AnyPath, command: str, options: Mapping[str, Any]) -> None:
    """Write the config of a run whose result is the one file `out`: model.config.yaml for model.npz."""
    name = f"{out.name.removesuffix('.npz')}.{CONFIG_FILE}"
    write_note(out.with_name(name), config_note(command, options, name))


def _entries(name: str) -> dict[str, Entry]:
    try:
        root = yaml.compose(to_path(name).read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise DsirError(f"--config {name}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(
            f"{name}, line {line}: not valid YAML ({error.problem}).\n"
            "Indent with spaces, and put a value in single quotes if it begins with * or has a colon."
        ) from None
    except yaml.YAMLError:
        raise UsageError(f"{name} is not text in UTF-8. Save it so, or name a YAML file.") from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(
            f"{name}, line {_line(root)}: write each option as KEY: VALUE, such as fraction: 0.1."
        )
    pairs = _pairs(name, root, lambda key: key.replace("-", "_"))
    return {key: Entry(_value(name, node), line) for key, (line, node) in pairs.items() if node.tag != _NULL}


def _pairs(
    name: str, mapping: yaml.MappingNode, spelling: Callable[[str], str] = str
) -> dict[str, tuple[int, yaml.Node]]:
    """Return each key's line and value. YAML itself would silently keep the last of two equal keys."""
    pairs: dict[str, tuple[int, yaml.Node]] = {}
    for key_node, node in mapping.value:
        key = spelling(_text(name, key_node))
        if key in pairs:
            raise UsageError(
                f"{name}, line {_line(key_node)}: {key} is given twice. Give it once, with a list such as "
                "[a, b] if it takes several values."
            )
        pairs[key] = _line(key_node), node
    return pairs


def _value(name: str, node: yaml.Node) -> Value:
    if isinstance(node, yaml.MappingNode):
        return {key: _texts(name, inner) for key, (_, inner) in _pairs(name, node).items()}
    return _texts(name, node)


def _texts(name: str, node: yaml.Node) -> str | list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [_text(name, item) for item in node.value]
    return _text(name, node)


def _text(name: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise UsageError(
            f"{name}, line {_line(node)}: a plain value is needed here. Put it in single quotes."
        )
    if node.tag.startswith("!"):
        raise UsageError(f"{name}, line {_line(node)}: a value that begins with ! needs single quotes.")
    return str(node.value)


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _below(directory: str, key: str, value: Any) -> Any:
    """Return an option's value with its relative paths joined to `directory`, and ~ as a shell reads it."""

    def joined(paths: Any) -> Any:
        if isinstance(paths, list):
            return list(map(joined, paths))
        is_path = not (is_url(paths) or paths.startswith(("hf:", "file:")) or paths in ("-", IN_MEMORY))
        return os.path.join(directory, os.path.expanduser(paths)) if is_path else paths

    if key in _PATHS_OR_HUB_NAMES and isinstance(value, str):
        return joined(value) if os.path.exists(joined(value)) else value
    if key not in _PATHS:
        return value
    if isinstance(value, dict) and key == "target":
        return {joined(path): share for path, share in value.items()}
    if isinstance(value, dict):
        return {name: joined(paths) for name, paths in value.items()}
    if key == "domain":
        pairs = (pair.partition("=") for pair in ([value] if isinstance(value, str) else value))
        return [f"{name}{equals}{path and joined(path)}" for name, equals, path in pairs]
    return joined(value)


def _plain(value: Any) -> Any:
    """Return a keyword argument as switches, strings, lists and mappings. A list of one is its item."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        items = list(map(_plain, value))
        return items[0] if len(items) == 1 else items
    return str(value) if isinstance(value, Number) else IN_MEMORY


def _with_numbers(value: Any) -> Any:
    """Return a value with a number for each string that spells one as YAML does, to save the quotes."""
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    for number_type in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            if yaml.safe_dump([number_type(value)]) == f"- {value}\n":
                return number_type(value)
    return value
