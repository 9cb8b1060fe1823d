from dataclasses import asdict
from pathlib import Path

import click

from pipelines.commands import _shared


@click.command("doctor")
@_shared.device_option
@click.option(
    "--folder", type=_shared.PATH, default=".", help="Where stores and runs will go.  [default: .]"
)
@_shared.json_option
def command(device: str, folder: Path, as_json: bool) -> None:
    """Check this machine, and try training on its device."""
    from pipelines.diagnosis import doctor

    diagnosis = doctor(device, folder)
    if as_json:
        _shared.echo_json({"healthy": diagnosis.healthy, **asdict(diagnosis)})
    else:
        for finding in diagnosis.findings:
            click.echo(f"{finding.status:6}{finding.topic:10}{_shared.printable(finding.found)}")
            if finding.advice:
                click.echo(f"{'':16}{_shared.printable(finding.advice)}")
    if errors := [finding for finding in diagnosis.findings if finding.status == "error"]:
        raise click.ClickException(f"{errors[0].found}: {errors[0].advice}")
