"""The layout of --help: an example first, and the options grouped by topic."""

from collections.abc import Callable
from typing import Any

import click

from .config_file import config_option, settle_overrides

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


class TopicCommand(click.Command):
    """A command whose help begins with `example`, and lists its options under their topics.

    It also takes --config.
    """

    def __init__(self, *arguments: Any, example: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.example = example
        self.params.append(config_option())

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        settle_overrides(ctx)
        return rest

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Example"):
            formatter.write_text(f"\b\n{self.example}")  # click does not wrap a paragraph after \b
        super().format_help_text(ctx, formatter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {}
        title = "Options"
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                title = getattr(parameter, "topic", title)  # --config and --help join the last
                rows.setdefault(title, []).append(row)
        for title, topic_rows in rows.items():
            with formatter.section(title):
                formatter.write_dl(topic_rows)


def topic(title: str, *options: Decorator) -> Decorator:
    """Return a decorator that adds `options` to a command, to be listed under `title`."""

    def decorate(function: Any) -> Any:
        for option in reversed(options):
            function = option(function)
            function.__click_params__[-1].topic = title
        return function

    return decorate
