"""The list of commands."""

import typer

from convolt.tools.cli.bench import bench
from convolt.tools.cli.blur import blur
from convolt.tools.cli.check import check
from convolt.tools.cli.info import info
from convolt.tools.cli.tune import tune

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(bench)
app.command()(blur)
app.command()(check)
app.command()(info)
app.command()(tune)


@app.callback()
def _commands() -> None:
    """Fast convolution kernels for PyTorch."""
