"""Whether this machine is ready, and what to do where it is not."""

from dataclasses import dataclass
from pathlib import Path

from captioner.devices import check_device_name, pick_device
from extract.base.errors import CaptionerError
from extract.base.paths import PathLike
from extract.base.progress import activity
from pipelines.diagnosis import machine
from pipelines.diagnosis.machine import Finding
from pipelines.diagnosis.trial import try_device


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]

    @property
    def healthy(self) -> bool:
        return all(finding.status != "error" for finding in self.findings)


def doctor(device: str = "auto", folder: PathLike = ".") -> Diagnosis:
    """Look at the machine, then train and decode briefly on `device`. Nothing is downloaded.

    `folder` is where stores and runs will go.
    """
    check_device_name(device)
    with activity("Looking at the machine"):
        host = list(machine.host())
        files = [*machine.java(), *machine.weights(), *machine.disks(Path(folder))]
    try:
        chosen = pick_device(device)
    except CaptionerError as error:
        unusable = Finding("device", "error", f"{device} cannot be used", str(error))
        return Diagnosis([*host, unusable, *files])
    with activity(f"Training on {chosen}"):
        return Diagnosis([*host, *machine.devices(device, chosen), *files, *try_device(chosen)])
