"""Whether a default selection keeps out benchmark examples and copies, and what that costs. Needs Linux.

    python benchmarks/hygiene.py WEB [leaks] [copies] [speed] [memory] [exclude]

Without a section's name, all are run. `copies` needs the `peers` extra. WEB has zstd JSON Lines with `text`:

    raw/filtered, raw/whole_pages, raw/other_languages    web pages; whole_pages has a `url` too
    copies/main_content                                   the main text of whole_pages, with its `url`
    labelled/*                                            other pages, which `exclude` takes for examples
    target/NAME, heldout/NAME                             halves of arc, gsm8k, lambada, mmlu and piqa

allenai/decon takes part in `leaks` if --decon names a Python, 3.12 or later, that has PyPI's `decontaminate`.
That package is a third party's binding of it.
"""

import argparse
import logging
import shlex
import tempfile
from pathlib import Path

import hygiene_copies
import hygiene_cost
import hygiene_leaks

# A child's peak memory starts from its parent's, so the sections that measure it come first.
SECTIONS = {
    "memory": hygiene_cost.show_memory,
    "exclude": hygiene_cost.show_exclude_memory,
    "speed": hygiene_cost.show_speed,
    "leaks": hygiene_leaks.show,
    "copies": hygiene_copies.show,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("web", type=Path)
    add("sections", nargs="*", metavar="section")
    add("--seed", type=int, default=0)
    add("--examples", type=int, default=50, help="leaks: examples to plant, of each benchmark in each form")
    add("--decon", metavar="PYTHON", type=shlex.split, help="leaks: a Python that can import decon")
    add("--copies", type=int, default=500, help="copies: near-copies to plant, of each kind")
    add("--size", default="5GB", help="speed: the pool. memory: the larger pool. exclude: ten times the pool")
    add("--repeats", type=int, default=3, help="speed: rounds")
    add("--baseline", metavar="PYTHON", type=shlex.split, help="speed: a Python with another version of dsir")
    add("--exclude-size", default="100MB", help="exclude: the examples")
    options = parser.parse_intermixed_args()
    for unknown in sorted(set(options.sections) - SECTIONS.keys()):
        parser.error(f"no section {unknown}; there are {', '.join(SECTIONS)}")
    logging.disable(logging.WARNING)  # every run would remark that it cannot select all of its pool
    for name, show in SECTIONS.items():
        if name in options.sections or not options.sections:
            with tempfile.TemporaryDirectory(prefix="dsir-hygiene-") as folder:
                show(options, Path(folder))


if __name__ == "__main__":
    main()
