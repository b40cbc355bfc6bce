"""The list of commands."""

import typer

from convolt.cli.bench import bench
from convolt.cli.blur import blur

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(bench)
app.command()(blur)


@app.callback()
def _commands() -> None:
    """Fast convolution kernels for PyTorch."""
