"""The dataset card of a selection or a blend: the README.md by which the Hugging Face Hub loads its folder.

A card is meant to be published, so it has no text of any row or example, and no full path of this machine.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from dsir.errors import flag_of
from dsir.reporting import text
from dsir.reporting.text import counted, printable

CARD = "README.md"
GIT_IGNORE = ".gitignore"
# The Hub leaves out of an upload what .gitignore lists.
NOT_PUBLISHED = """\
# Only the rows and the card are published. Other files quote what was left out, or name your paths and URLs.
/*
!/.gitattributes
!/.gitignore
!/LICENSE*
!/README.md
!/data/
!/validation/
"""

_FOLDERS_SHOWN = 20
_SPLIT_FOLDERS = {"train": "data", "validation": "validation"}
_SIZE_LIMITS = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B", "100B", "1T")  # the Hub's, in rows

Manifest = dict[str, Any]


def dataset_card(manifest: Manifest) -> str:
    """Return the card of the `select` or `blend` run that has this manifest."""
    if first := manifest.get("first_run"):  # an update is given a model, and not what that was fitted to
        inputs = {"pool": manifest["inputs"]["pool"], **first["inputs"]}
        manifest = manifest | {"settings": first["settings"], "inputs": inputs}
    is_blend = manifest["command"] == "blend"
    title = "A mixture of domains" if is_blend else "A selection of documents"
    documents = counted(manifest["documents"]["selected"], "document")
    sections = [
        f"---\n{yaml.safe_dump(_metadata(manifest), sort_keys=False)}---",
        f"# {title}",
        f"{documents} for pretraining, made with `dsir {manifest['command']}` {manifest['dsir_version']}. "
        "The rows keep the licences of their sources.",
        "## Contents",
        _domains(manifest) if is_blend else _amounts(manifest),
        *_remarks(manifest),
        "## Sources",
        _table(["Use", "Files", "Count"], list(_sources(manifest["inputs"]))),
        "## What was left out",
        _left_out(manifest),
        "## Settings",
        _table(["Option", "Value"], _settings(manifest)),
    ]
    return "\n\n".join(sections) + "\n\n"


def _metadata(manifest: Manifest) -> dict[str, Any]:
    """The default config has all rows. In a blend by domain, each domain is a config too."""
    paths = [output["path"] for output in manifest["outputs"]]
    patterns = list(dict.fromkeys(re.sub(r"part-\d+\.(?=[^/]*$)", "part-*.", path) for path in paths))

    def config(name: str, folder: str) -> dict[str, Any]:
        splits = {
            split: [pattern for pattern in patterns if pattern.startswith(f"{top}/{folder}")]
            for split, top in _SPLIT_FOLDERS.items()
        }
        files = [{"split": split, "path": found} for split, found in splits.items() if found]
        return {"config_name": name, "data_files": files}

    domains = [path.split("/")[1] for path in patterns if path.startswith("data/") and path.count("/") == 2]
    return {
        "task_categories": ["text-generation"],
        "tags": ["dsir"],
        "size_categories": [_size_category(manifest["documents"]["selected"])],
        "configs": [
            config("default", ""),
            *(config(name, f"{name}/") for name in domains if name != "default"),
        ],
    }


def _size_category(rows: int) -> str:
    above = len(str(rows)) - 3  # how many of the limits it reaches
    if above <= 0:
        return "n<1K"
    return "n>1T" if above >= len(_SIZE_LIMITS) else f"{_SIZE_LIMITS[above - 1]}<n<{_SIZE_LIMITS[above]}"


def _amounts(manifest: Manifest) -> str:
    names = {"documents": "Documents", "tokens": "dsir tokens", "bytes": "Bytes of text"}
    rows = [
        [name, f"{manifest[unit]['selected']:,}", f"{text.pool_size(unit, manifest) or 0:,}"]
        for unit, name in names.items()
    ]
    if tokenizer := manifest.get("tokenizer"):
        rows.append([f"Tokens of {_code(_public_name(tokenizer['name']))}", f"{tokenizer['selected']:,}", ""])
    return _table(["", "Selected", "In the pool"], rows)


def _domains(manifest: Manifest) -> str:
    tokenizer = manifest["settings"].get("tokenizer")
    unit = f"Tokens of {_code(_public_name(tokenizer))}" if tokenizer else "dsir tokens"
    rows = [
        [
            _code(name),
            f"{domain['weight']:.4f}",
            f"{domain['documents']:,}",
            f"{domain['tokens']:,}",
            f"{domain['epochs']:.2f}",
            f"{domain.get('validation', {}).get('documents', 0):,}",
        ]
        for name, domain in manifest["domains"].items()
    ]
    return _table(["Domain", "Weight", "Documents", unit, "Epochs", "Validation documents"], rows)


def _remarks(manifest: Manifest) -> list[str]:
    remarks = []
    if manifest["token_unit"] == text.OWN_TOKENS:
        remarks.append("dsir tokens are words and punctuation marks. A model's tokenizer usually gives more.")
    if text.has_repeats(manifest):
        remarks.append("Domains with over one epoch have repeated rows. Do not split `train` for validation.")
    if manifest.get("budget", {}).get("min_score") is not None:
        remarks.append(f"The cut-off was {text.rounded_down(manifest['budget']['min_score'])}.")
    if updates := manifest.get("updates"):
        remarks.append(
            f"Rows were added in {counted(len(updates), 'update')}. The settings are the first run's."
        )
    return [" ".join(remarks)] if remarks else []


def _sources(inputs: Manifest) -> Iterator[list[str]]:
    """Yield a row for each folder of each input."""
    by_use = {
        "Pool": inputs["pool"],
        "Target": [file for source in inputs.get("target", ()) for file in source["files"]],
        "Unwanted examples": [file for files in inputs.get("avoid", ()) for file in files],
        "Labels": inputs.get("labels", []),
        "Model": [inputs["model"]] if "model" in inputs else [],
        "Held out": [file for source in inputs.get("heldout", ()) for file in source["files"]],
        "Excluded": [file for source in inputs.get("exclude", ()) for file in source["files"]],
    }
    for use, files in by_use.items():
        by_folder: dict[str, list[str]] = {}
        for file in files:
            name = file.get("dataset") or _public_name(file["path"])
            by_folder.setdefault(file.get("dataset") or posixpath.dirname(name) + "/", []).append(name)
        groups = list(by_folder.items())
        for folder, names in groups[:_FOLDERS_SHOWN]:
            yield [use, _code(_public_name(names[0]) if len(set(names)) == 1 else folder), f"{len(names):,}"]
        if others := groups[_FOLDERS_SHOWN:]:
            yield [use, f"in {len(others):,} more folders", f"{sum(len(names) for _, names in others):,}"]


def _left_out(manifest: Manifest) -> str:
    settings = manifest["settings"]
    inputs = manifest["inputs"]
    has_examples = manifest["command"] == "select" or "examples" in inputs or "exclude" in inputs
    lines = [
        f"- Copies and near-copies were {'dropped' if settings.get('dedupe') else 'kept'}.",
        "- Rows that contain an example of a target, of held-out text or of an excluded set were dropped."
        if settings.get("decontaminate") and has_examples
        else "- Rows were not checked for a target's examples.",
    ]
    if counts := text.left_out(manifest):
        lines.append(f"- Left out: {counts}.")
    return "\n".join(lines)


def _settings(manifest: Manifest) -> list[list[str]]:
    rows = []
    for name, value in manifest["settings"].items():
        values = (
            [_public_name(value)] if name == "tokenizer" else value if isinstance(value, list) else [value]
        )
        if value is not False and value is not None:
            shown = "on" if value is True else ", ".join(_code(str(item)) for item in values)
            rows.append([_code(flag_of(name)), shown])
    return rows


def _public_name(path: str) -> str:
    """Return a local path's last folder and name, or a URL without its password and its query."""
    if path.removeprefix("hf:").startswith("/"):
        return "/".join(path.split("/")[-2:])
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", path) if "://" in path else path


def _code(users_text: str) -> str:
    """Return a Markdown code span for a table's cell, in which no character has a meaning."""
    escaped = printable(users_text).replace("\n", "\\n").replace("|", "\\|")
    longest = max(map(len, re.findall("`+", escaped)), default=0)
    fence = "`" * (longest + 1)
    return f"{fence} {escaped} {fence}" if longest else f"`{escaped}`"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
