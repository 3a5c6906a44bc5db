"""`tiercel doctor`."""

import json

from tiercel_service.cli.common import AsJson, CommandFailed, one_line


def doctor(as_json: AsJson = False) -> None:
    """Check the kernels on this machine's devices, then train, save and resume. Needs no Ray."""
    from tiercel.doctor.checkup import inventory, run_checks

    found, findings = inventory(), []
    if not as_json:
        print(*(f"{name:<20}{one_line(value)}" for name, value in found.items()), "", sep="\n", flush=True)
    for finding in run_checks():
        findings.append(finding)
        if not as_json:
            verdict = "ok" if finding.passed else "FAILED"
            row = f"{verdict:<8}{finding.check:<26}{finding.device:<10}{finding.precision:<23} {finding.detail}"
            print(one_line(row), flush=True)
    if as_json:
        print(json.dumps({"found": found, "checks": [finding._asdict() for finding in findings]}))
    if failures := sum(not finding.passed for finding in findings):
        raise CommandFailed(f"{failures} of {len(findings)} checks failed; do not train on this machine")
