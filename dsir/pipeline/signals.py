"""The options that choose a signal, which is what a selection goes by. Those of quality signals are here."""

from collections.abc import Sequence
from dataclasses import dataclass

from dsir.errors import DsirError, UsageError, flag_of
from dsir.io.records import Reader, checked_field
from dsir.io.sources import Source, find_each
from dsir.runtime.config import Options, input_files, setting

_SIGNALS = ("target", "labels", "score_field", "model")


def signal_flag(options: Options) -> str:
    """Return the flag of the one signal that is given. That of a --target with --avoid is --avoid."""
    given = [flag_of(name) for name in _SIGNALS if options[name] is not None]
    if options["avoid"] is not None and given != ["--target"]:
        raise UsageError(
            "--avoid goes with --target, which gives the good examples, and with no other signal."
        )
    if (options["labels"] is None) != (options["label_field"] is None):
        raise UsageError(
            "--labels and --label-field go together, as in --labels rated.jsonl --label-field score."
        )
    if len(given) != 1:
        raise UsageError("Give exactly one signal: --target, --labels, --score-field or --model.")
    if options["label"] is not None and given[0] not in ("--labels", "--model"):
        raise UsageError("--label chooses a class of --labels, or of a fastText --model.")
    return given[0] if options["avoid"] is None else "--avoid"


@dataclass(frozen=True)
class QualitySignal:
    """The inputs of the quality signal, if there is one."""

    avoid: list[Source] = input_files("avoid", lambda sources: [source.identity for source in sources])
    labels: Source | None = input_files("labels", lambda source: source.identity)
    label_field: str | None = setting("label_field", omit=None)
    label: str | None = setting("label", omit=None)
    score_field: str | None = setting("score_field", omit=None)

    @classmethod
    def from_options(cls, options: Options, reader: Reader, targets: Sequence[Source]) -> "QualitySignal":
        """Check the options, and find the files. `reader` is that of the `targets`."""
        fields = {
            name: None if options[name] is None else checked_field(flag_of(name), options[name])
            for name in ("label_field", "score_field")
        }
        avoid = find_each(options["avoid"], reader)
        if options["avoid"] is not None:
            _check_avoid(avoid, targets)
        labels = None
        if options["labels"] is not None:
            labels = Source.find(options["labels"], reader, streams=True)
        label = None if options["label"] is None else str(options["label"])
        return cls(avoid, labels, fields["label_field"], label, fields["score_field"])


def _check_avoid(avoid: Sequence[Source], targets: Sequence[Source]) -> None:
    if not avoid:
        raise UsageError("Give at least one --avoid.")
    if targets[0].share is not None:
        raise UsageError("With --avoid the targets are one class, so they take no shares.")
    wanted = {file.real for target in targets for file in target.files}
    for file in (file for source in avoid for file in source.files if file.real in wanted):
        raise DsirError(f"{file.name} is in both --target and --avoid. Give it to one of them.")
