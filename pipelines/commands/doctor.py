from typing import Any

import click

import captioner
from pipelines.commands import _shared


@click.command("doctor")
@_shared.device_option
@click.option(
    "--folder", type=_shared.PATH, default=".", help="Where stores and runs will go.  [default: .]"
)
@_shared.json_option
def command(**options: Any) -> None:
    """Check this machine, and try training on its device."""
    diagnosis, lines = captioner.doctor(**options), []
    for finding in diagnosis.findings:
        lines.append(f"{finding.status:6}{finding.topic:10}{finding.found}")
        if finding.advice:
            lines.append(f"{'':16}{finding.advice}")
    _shared.show({"healthy": diagnosis.healthy, **vars(diagnosis)}, *lines)
    if errors := [finding for finding in diagnosis.findings if finding.status == "error"]:
        raise click.ClickException(f"{errors[0].found}: {errors[0].advice}")
