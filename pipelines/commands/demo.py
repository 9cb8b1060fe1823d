from typing import Any

import click

from pipelines.commands import _shared


@click.command("demo")
@click.option("--out", type=_shared.PATH, default="demo-output", show_default=True)
@click.option("--workers", type=int, help="Ray workers; 0 does without Ray.")
@_shared.device_option
@_shared.json_option
def command(**options: Any) -> None:
    """The whole flow on drawn scenes: extract, train, caption, report."""
    from pipelines.demo.flow import run_demo

    result = run_demo(**options)
    scenes, width = result.scenes, max(len(scene.caption) for scene in result.scenes)
    right = sum(scene.right for scene in scenes)
    _shared.show(
        result,
        f"{'':6}{'The model says':<{width}}  The truth",
        *(f"{'right' if s.right else 'wrong'} {s.caption:<{width}}  {s.truth}" for s in scenes),
        "",
        f"{right} of {len(scenes)} unseen scenes have every colour and shape right.",
        f"The run is in {result.run}",
        f"Open the report in a browser: {result.report}",
    )
