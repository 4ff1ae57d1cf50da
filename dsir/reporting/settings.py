"""The inputs, filters and other settings of a `select` or `report` run, as its page lists them."""

import shlex
from collections.abc import Sequence
from typing import Any

from dsir.errors import flag_of, some_of
from dsir.reporting.text import counted

_OFF = "off"
# The filters that are shown even when they are off, which is when a manifest's settings lack them.
_FILTERS = ("decontaminate", "dedupe", "quality_filter", "min_tokens")


def rows(manifest: dict[str, Any]) -> list[tuple[str, str]]:
    """Return a name and a description for each input and each filter, and one for all the other settings."""
    inputs = manifest["inputs"]
    settings = dict(manifest["settings"])
    listed = []
    if "selected" in inputs:
        listed.append(("Selection", _files(inputs["selected"])))
    listed.append(("Pool", _files(inputs["pool"])))
    listed += [("Target", _files(target["files"])) for target in inputs.get("target", ())]
    listed += [("Avoid", _files(files)) for files in inputs.get("avoid", ())]
    if "labels" in inputs:
        listed.append(("Labels", _files(inputs["labels"])))
    if "model" in inputs:
        listed.append(("Model", inputs["model"]["path"]))
    listed += [("Held out", _files(source["files"])) for source in inputs.get("heldout", ())]
    if manifest["command"] == "select":
        for name in _FILTERS:
            value = settings.pop(name, False)
            listed.append((flag_of(name), "on" if value is True else str(value or _OFF)))
        excluded = [file for source in inputs.get("exclude", ()) for file in source["files"]]
        listed.append(("--exclude", _files(excluded) if excluded else _OFF))
    flags = [flag for name, value in settings.items() for flag in typed_flags(name, value)]
    return [*listed, ("Other options", " ".join(flags))]


def _files(files: Sequence[dict[str, Any]]) -> str:
    paths = some_of([file["path"] for file in files])
    return paths if len(files) == 1 else f"{counted(len(files), 'file')}: {paths}"


def typed_flags(name: str, value: Any) -> list[str]:
    """Return a setting as it is typed. A list repeats its flag, and a switch that is off has none."""
    if isinstance(value, bool):
        return [flag_of(name)] if value else []
    values = value if isinstance(value, list) else [value]
    return [f"{flag_of(name)} {shlex.quote(str(item))}" for item in values]
