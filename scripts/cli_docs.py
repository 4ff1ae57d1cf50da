"""Write docs/cli.md from the commands' own help."""

from pathlib import Path

import click
from dsir_cli.main import main

PAGE = Path(__file__).parent.parent / "docs" / "cli.md"
INTRODUCTION = """# Command line

Results go to standard output; progress and warnings go to standard error. The exit status is 0 on
success, 1 for bad data or a failed run, and 2 for wrong usage.

Counts take `K`, `M`, `B` and `T`. Sizes take `kB`, `MB`, `GB` and `TB`, or `KiB`, `MiB` and so on.
Every command also takes its options [from a file](repeating.md#--config).
"""


def commands(group, before=""):
    for name, command in group.commands.items():
        yield before + name, command
        if isinstance(command, click.Group):
            yield from commands(command, f"{before}{name} ")


def page():
    sections = [INTRODUCTION]
    for name, command in commands(main):
        context = click.Context(
            command, info_name=f"dsir {name}", terminal_width=110, **main.context_settings
        )
        sections.append(f"## dsir {name}\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
