"""--config, which gives a command its options from a YAML file. Flags override the file."""

import difflib
import os
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

import dsir
from dsir.reporting.text import printable

from .terminal import click_errors

if TYPE_CHECKING:
    from dsir.runtime.config_file import Entry

_MAPPINGS = "dsir.config mappings"  # in the context's `meta`
_TAKES_MAPPING = ("domain", "path", "pin", "selections", "target")
# A command takes one budget, so one that is given as a flag overrides any other in the file.
_BUDGETS = ("docs", "tokens", "bytes", "fraction", "min_score")
# The same holds for a signal, with the options that belong to it.
_SIGNALS = ("target", "labels", "score_field", "model")
_OF_SIGNALS = ("avoid", "label_field", "label")


def config_option() -> click.Option:
    """Return the option. It is read before all others, and its values become their defaults."""
    return click.Option(
        ["--config"],
        metavar="FILE",
        multiple=True,
        is_eager=True,
        expose_value=False,
        callback=_load,
        help="Read options from this YAML file, such as a run's config.yaml. Flags override it.",
    )


def settle_overrides(context: click.Context) -> None:
    """Correct the parsed parameters where the file and the flags meet."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    from_file = {name for name, source in sources.items() if source is ParameterSource.DEFAULT_MAP}
    typed = {name for name, source in sources.items() if source is ParameterSource.COMMANDLINE}
    overridden = set(_BUDGETS) if typed.intersection(_BUDGETS) else set()
    if typed.intersection(_SIGNALS) and from_file.intersection(_SIGNALS):
        overridden |= {*_SIGNALS, *_OF_SIGNALS}
        if not (typed & {"target", "labels"} or context.params.get("heldout")):
            overridden.add("target_field")
    context.params |= dict.fromkeys(from_file & overridden)
    mappings = context.meta.get(_MAPPINGS, {})
    context.params |= {name: mappings[name] for name in from_file - overridden if name in mappings}


def _load(context: click.Context, _: click.Parameter, names: tuple[str, ...]) -> None:
    if not names:
        return
    if len(names) > 1:
        raise click.UsageError("--config can be given only once.")
    with click_errors():
        context.default_map = _defaults(context, names[0])


def _defaults(context: click.Context, file: str) -> dict[str, Any]:
    """Return the file's values by the names of the command's parameters."""
    from dsir.runtime.config_file import read_config

    command = " ".join(_command_words(context))
    entries = read_config(file, command)
    written_by = entries.pop("dsir_version", None)
    if written_by and written_by.value != dsir.__version__:
        message = f"{file} was written by dsir {written_by.value}, and this is {dsir.__version__}."
        click.echo(printable(f"Warning: {message} The changelog says where results differ."), err=True)
    parameters = {
        _key_of(parameter): parameter for parameter in context.command.params if parameter.expose_value
    }
    defaults: dict[str, Any] = {}
    for key, entry in entries.items():
        where = f"{file}, line {entry.line}"
        if key not in parameters:
            raise dsir.UsageError(
                f"{where}: `dsir {command}` has no option {key}. {_advice(key, list(parameters))}"
            )
        defaults[str(parameters[key].name)] = _checked(context, parameters[key], entry, where)
    if "out" in parameters and "out" not in defaults and written_by:
        defaults |= _own_out(file, "part" in entries)
    return defaults


def _command_words(context: click.Context) -> list[str]:
    """Return the words between `dsir` and the arguments, such as `trees train`."""
    return [*_command_words(context.parent), str(context.command.name)] if context.parent else []


def _key_of(parameter: click.Parameter) -> str:
    return parameter.opts[0].lstrip("-").replace("-", "_")


def _advice(key: str, known: list[str]) -> str:
    plain = key.lstrip("_")
    if plain.removeprefix("no_") in known and plain not in known:
        return f"Did you mean {plain.removeprefix('no_')}: false?"
    if matches := difflib.get_close_matches(plain.lower(), known, 1):
        return f"Did you mean {matches[0]}?"
    return f"It has: {', '.join(sorted(known))}."


def _checked(context: click.Context, parameter: click.Parameter, entry: "Entry", where: str) -> Any:
    """Return an entry's value as click takes it for `parameter`."""
    key = _key_of(parameter)
    value = entry.value
    if isinstance(value, dict):
        if key not in _TAKES_MAPPING:
            raise dsir.UsageError(f"{where}: {key} takes no mapping. Put its value in single quotes.")
        context.meta.setdefault(_MAPPINGS, {})[key] = value
        value = list(value)
    values = value if isinstance(value, list) else [value]
    if key == "min_score":
        values = [",".join(values)]
    takes_list = parameter.multiple or parameter.nargs == -1
    # An option with a callback is one of `options.once`.
    if len(values) != 1 and (parameter.callback or not takes_list):
        raise dsir.UsageError(f"{where}: {key} takes one value, not a list.")
    try:
        return parameter.type_cast_value(context, values if takes_list else values[0])
    except click.BadParameter as error:
        raise dsir.UsageError(f"{where}: {key}: {error.message}") from None


def _own_out(file: str, is_part: bool) -> dict[str, str]:
    """Return --out for a config that lies in its run's folder, or nothing for any other."""
    from dsir.runtime.config_file import CONFIG_FILE
    from dsir.runtime.output_folder import RUN_FILE
    from dsir.stores.url import to_path

    folder, name = os.path.split(file)
    if name != CONFIG_FILE or not to_path(file).with_name(RUN_FILE).is_file():
        return {}
    if is_part:  # `dsir score --part` writes to a folder inside --out
        folder = os.path.dirname(folder) or os.path.dirname(os.path.abspath(folder))
    return {"out": folder or os.curdir}
