"""`shardwright doctor`, which must run whatever is wrong with torch."""

import sys
from collections.abc import Iterable

from shardwright._cli.doctor.finding import Finding
from shardwright._cli.doctor.host import check_host
from shardwright._cli.doctor.packages import check_packages, check_versions


def _report(title: str, findings: Iterable[Finding]) -> int:
    """Prints each finding as it comes, so that a hang shows where it is. Counts the faults."""
    print(title, flush=True)
    faults = 0
    try:
        for finding in findings:
            print(finding, flush=True)
            faults += finding.level == "fault"
    except Exception as error:  # A broken or very old torch may raise anything.
        remedy = "Mend what this names, and run the doctor again."
        print(Finding("fault", f"The check could not finish: {error}", remedy), flush=True)
        faults += 1
    return faults


def run_doctor_command(timeout: float) -> int:
    torch_faults = _report("Versions", check_versions())
    faults = _report("Packages", check_packages()) + _report("Host", check_host())
    if sys.modules.get("torch"):
        from shardwright._cli.doctor.devices import check_backends, check_devices

        faults += _report("Devices", check_devices())
        torch_faults += _report("Backends", check_backends())
    if torch_faults:
        _report("Collective", [Finding("note", "None was tried.", "Mend the faults above first.")])
    else:
        from shardwright._cli.doctor.collective import check_collective

        faults += _report("Collective", check_collective(timeout))
    faults += torch_faults
    print(f"{faults or 'No'} {'fault' if faults == 1 else 'faults'} found.")
    return 1 if faults else 0
