from pathlib import Path

import click

from pipelines.commands import _shared


@click.command("demo")
@click.option("--out", type=_shared.PATH, default="demo-output", show_default=True)
@click.option("--workers", type=int, help="Ray workers; 0 does without Ray.")
@_shared.device_option
@_shared.json_option
def command(out: Path, workers: int | None, device: str, as_json: bool) -> None:
    """The whole flow on drawn scenes: extract, train, caption, report."""
    from captioner.devices import keep_freed_memory
    from pipelines.demo import run_demo

    keep_freed_memory()
    result = run_demo(out, workers=workers, device=device)
    if as_json:
        _shared.echo_json({**vars(result), "scenes": [vars(scene) for scene in result.scenes]})
        return
    width = max(len(scene.caption) for scene in result.scenes)
    click.echo(f"\n{'':6}{'The model says':<{width}}  The truth")
    for scene in result.scenes:
        verdict = "right" if scene.right else "wrong"
        click.echo(f"{verdict} {scene.caption:<{width}}  {scene.truth}")
    right = sum(scene.right for scene in result.scenes)
    click.echo(
        f"\n{right} of {len(result.scenes)} unseen scenes have every colour and shape right."
    )
    click.echo(f"The run is in {_shared.printable(result.run)}")
    click.echo(f"Open the report in a browser: {_shared.printable(result.report)}")
