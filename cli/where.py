"""The --where option, which every command that reads a pool for some of its rows shares."""

import click

where_option = click.option(
    "--where",
    multiple=True,
    metavar="'FIELD OP VALUE'",
    help="Use only the rows that meet this condition, such as 'language in en,de' or 'meta.year >= 2020'. "
    "OP is = != < <= > >= in, not in, or ~ or !~ for a regular expression. Repeat it for several that must "
    "all hold.",
)
