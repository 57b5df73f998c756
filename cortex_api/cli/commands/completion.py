"""`cortex completion`. It may run at every shell startup, so it does not import the engine."""

import click
from click.shell_completion import get_completion_class


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a shell's completion script. Example: eval "$(cortex completion bash)"."""
    completion_class = get_completion_class(shell)
    assert completion_class
    click.echo(
        completion_class(context.find_root().command, {}, "cortex", "_CORTEX_COMPLETE").source()
    )
