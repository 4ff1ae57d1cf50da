"""A folder that `dsir tokenize` wrote, as `dsir export` reads it from the manifest."""

from dataclasses import dataclass, replace

from dsir.errors import DsirError
from dsir.mixture.weights import WEIGHTS_FILE, WeightsFile
from dsir.runtime.config_file import CONFIG_FILE
from dsir.runtime.ledger import JsonObject
from dsir.runtime.output_folder import finished_manifest
from dsir.stores.url import AnyPath, size_of


@dataclass(frozen=True)
class TokenFolder:
    path: AnyPath  # absolute, since a trainer runs in another folder
    manifest: JsonObject

    @classmethod
    def at(cls, path: AnyPath) -> "TokenFolder | None":
        """Return the folder at `path`, or None if `dsir tokenize` did not write it."""
        manifest = finished_manifest(path, ["tokenize"])
        return cls(path.resolve(), manifest) if manifest else None

    @property
    def format(self) -> str:
        """The value of its --to."""
        return str(self.manifest["settings"]["to"])

    @property
    def has_repeats(self) -> bool:
        """Whether its rows are those of a blend that repeats some, or of runs that may share some."""
        return bool(self.manifest["inputs"].get("repeats"))

    def check_files(self) -> None:
        """Raise if a file of tokens is gone, or has another size than it was written with."""
        for output in self.manifest["outputs"]:
            path = self.path / output["path"]
            if output["path"] != WEIGHTS_FILE and size_of(path) != output["size"]:
                raise DsirError(
                    f"{path} is gone, or has another size than it was written with.\n"
                    f"Restore it, or write it again: dsir tokenize --config {self.path / CONFIG_FILE}"
                )

    def with_true_counts(self, weights: WeightsFile) -> WeightsFile:
        """Return `weights` with this folder's documents and tokens for each domain that it has."""
        counted = {
            name: replace(weights.domain(name), documents=row["documents"], tokens=row["tokens"])
            for name, row in self.manifest["domains"].items()
        }
        return replace(weights, domains=weights.domains | counted)
