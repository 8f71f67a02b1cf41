"""A command whose --help lists its flags under headings."""

from collections.abc import Mapping, Sequence
from typing import Any

import click


class GroupedCommand(click.Command):
    def __init__(self, *args: Any, flags: Mapping[str, Sequence[click.Option]], **kwargs: Any) -> None:
        """`flags` has the flags of each heading."""
        super().__init__(*args, **kwargs)
        self.flags = flags
        for group in flags.values():
            self.params.extend(group)

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, group in self.flags.items():
            with formatter.section(heading):
                formatter.write_dl([_help_row(flag, context) for flag in group], col_max=27)


def _help_row(flag: click.Option, context: click.Context) -> tuple[str, str]:
    """Of a flag's several spellings, only the first is shown."""
    short_names = [name for name in flag.opts if not name.startswith("--")]
    long_names = [name for name in flag.opts if name.startswith("--")]
    if flag.secondary_opts:  # it is on by default, so the user needs the other name
        long_names = flag.secondary_opts
    usage = ", ".join([*short_names, long_names[0]])
    if not flag.is_flag:
        usage += f" {flag.make_metavar(context)}"
    return usage, flag.help or ""
