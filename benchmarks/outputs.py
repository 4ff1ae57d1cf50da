"""Print a digest of every file and summary that dsir's commands write, to compare two versions of the code.

    python benchmarks/outputs.py sample_data/pool --target sample_data/target/contracts.jsonl \\
        --heldout sample_data/target/astronomy.jsonl --scratch scratch > after.txt

Run it on each version with the same arguments, and compare the two listings with diff. Outputs record
absolute paths, so --scratch must be the same too. POOL is a folder of JSON Lines files, one for each domain.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import sys
from pathlib import Path

from click.testing import CliRunner
from dsir_cli.main import main as dsir_main

# Each run writes to the folder of its name. Later runs read what earlier ones wrote.
RUNS = {
    "select": "select {pool} --target {target} --fraction 0.05",
    "shares": "select {pool} --target {target}=2 --target {heldout}=1 --docs 200 --dedupe --shuffle --seed 3",
    "filtered": "select {pool} --target {target} --heldout {heldout} --bytes 200KB --chunk 64"
    " --quality-filter --min-tokens 45 --exclude select/data --compress zstd",
    "paper": "select {pool} --target {target} --features reference --docs 100 --top-k --format parquet",
    "dsir": "select {pool} --target {target} --method dsir --tokens 20000 --domain-field id",
    "parquet": "select paper/data --target {target} --docs 20 --chunk 100 --shuffle",
    "model.npz": "fit {pool} --target {target} --fraction 0.05 --dedupe",
    "skipping": "select {pool} --model model.npz --heldout {heldout} --docs 50 --on-error skip",
    "score": "score {pool} --model model.npz --dedupe --quality-filter --exclude select/data",
    "models": "score {pool} --model model.npz --model dsir/model.npz --model shares/model.npz --part 1/2",
    "rescored": "select {pool} --model model.npz --scores score --docs 80 --dedupe --quality-filter"
    " --exclude select/data",
    "report": "report select/data --pool {pool} --target {target} --heldout {heldout} --domain-field id",
    "mix": "mix {pool} --steps 40 --repeats 2 --train-tokens 1M --max-epochs 8",
    "clusters": "mix {pool} --clusters 3 --method group-dro --steps 30 --repeats 2",
    "cvar": "mix {pool} --method cvar --steps 30 --repeats 2 --compare mix/weights.json",
    "aimed": "mix {pool} --target {target} --steps 30 --repeats 2",
    "blend": "blend {pool} --weights mix/weights.json --tokens 100000 --compress gzip",
    "domains": "blend {pool} --weights clusters/weights.json --tokens 50000 --by-domain --format parquet",
}
TRAINERS = ("megatron", "neox", "levanter", "mosaic", "nanotron", "hf", "doremi")
# These write no files.
PRINTING = {
    "explain": "explain model.npz",
    "explain-text": "explain shares/model.npz 'The party shall observe the red star, the red star.'",
    "explain-dsir": "explain dsir/model.npz 'The party shall observe the red star.'",
    **{f"export-{trainer}": f"export mix/weights.json --to {trainer}" for trainer in TRAINERS},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pool", type=Path)
    parser.add_argument("--target", type=Path, required=True)
    parser.add_argument("--heldout", type=Path, required=True)
    parser.add_argument("--scratch", type=Path, required=True, help="a new folder, removed at the end")
    parser.add_argument("--keep", type=Path, help="move the outputs here instead of removing them")
    arguments = parser.parse_args()
    names = ("pool", "target", "heldout")
    paths = {name: shlex.quote(str(getattr(arguments, name).resolve())) for name in names}
    scratch = arguments.scratch.resolve()
    keep = arguments.keep and arguments.keep.resolve()
    scratch.mkdir(parents=True)
    os.chdir(scratch)
    try:
        for name, command in RUNS.items():
            run(name, f"{command.format(**paths)} --out {name} --quiet")
            for file in files_of(Path(name)):
                os.utime(file, (0, 0))  # a run records the times of the files that it reads
                print(digest(file.read_bytes()), file)
        for name, command in PRINTING.items():
            run(name, command)
    finally:
        os.chdir(scratch.parent)
        if keep:
            shutil.move(scratch, keep)
        else:
            shutil.rmtree(scratch)


def run(name, command):
    """Run one command with --json, and print the digest of what it printed."""
    result = CliRunner().invoke(dsir_main, [*shlex.split(command), "--json"], catch_exceptions=False)
    if result.exit_code:
        sys.exit(f"dsir {command}\n{result.stderr}")
    Path(f"{name}.stdout").write_bytes(result.stdout_bytes)
    print(digest(result.stdout_bytes), name, "(standard output)")


def files_of(out):
    """The files of an output, without the hidden ones, which are locks and caches."""
    if out.is_file():
        return [out]
    files = (path for path in sorted(out.rglob("*")) if path.is_file())
    return [path for path in files if not any(part.startswith(".") for part in path.parts)]


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


if __name__ == "__main__":
    main()
