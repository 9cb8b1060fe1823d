from typing import Any

import click

import captioner
from pipelines.commands import _shared


@click.command("serve")
@_shared.optional_runs_option
@_shared.prompt_option
@_shared.model_file_option
@_shared.names_options
@click.option(
    "--review",
    type=_shared.PATH,
    metavar="FILE",
    help="In place of a model, open what `caption --out` wrote, to check and correct it.",
)
@click.option("--format", metavar="NAME", help="Of that file, if `caption` was given one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="0 takes any free one.",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="A name that requests may have as their Host or Origin, as behind a proxy.",
)
@click.option(
    "--max-upload",
    type=click.IntRange(min=1),
    default=20,
    show_default=True,
    metavar="MB",
    help="A larger request gets status 413.",
)
@click.option(
    "--max-queue",
    type=click.IntRange(min=1),
    default=32,
    show_default=True,
    help="Requests in hand at once; one more gets status 503.",
)
@_shared.stage_option
@_shared.preset_option
@_shared.set_option
@_shared.device_option
@_shared.json_option
def command(host: str, port: int, max_upload: int, max_queue: int, **options: Any) -> None:
    """Keep a run loaded behind a web page and a JSON API, or review a finished job."""
    from pipelines.server import Limits, create_app, create_review_app, listen, serve, url_of
    from pipelines.server.guards import NOBODYS_NAME

    runs, allowed = options.pop("runs") or None, options.pop("allow_host")
    review, format = options.pop("review"), options.pop("format")
    if review and (runs or options.pop("device") != "auto" or any(options.values())):
        raise click.UsageError("--review loads no model, and takes none of a model's options")
    if format and not review:
        raise click.UsageError("--format is for the file of --review")
    hosts = allowed if NOBODYS_NAME.fullmatch(host) else [*allowed, host]
    limits = Limits(upload_bytes=max_upload * 10**6, queue=max_queue)
    with listen(host, port) as listener:  # first, so that a busy port wastes no loading
        if review:
            app = create_review_app(review, format, hosts=hosts)
        else:
            app = create_app(captioner.Captioner.load(runs, **options), limits, hosts=hosts)
        url = url_of(listener)
        _shared.show({"url": url}, f"Serving at {url} (Ctrl-C stops it)")
        serve(app, listener)
