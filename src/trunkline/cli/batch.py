"""`trunkline batch`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from trunkline.cli.options import read_settings, start_log, with_flags
from trunkline.settings import FLAGS


@with_flags(*(flag for flag in FLAGS.values() if flag.scope == "engine"), FLAGS["served_model_name"])
def batch(
    context: typer.Context,
    input_path: Annotated[
        Path, typer.Option("--input", "-i", metavar="FILE", help="Requests, in OpenAI's batch JSON Lines.")
    ],
    output_path: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Results. If it exists, the batch resumes.")
    ],
    **_: Any,
) -> None:
    """Answer a file of requests, in an order that computes each shared prefix once.

    Run again with the same output, it does only what is missing. The exit status is 3 if some lines failed.
    """
    settings = start_log(read_settings(context))

    from trunkline.batch.run import run_batch

    raise typer.Exit(run_batch(settings, input_path.expanduser(), output_path.expanduser()))
