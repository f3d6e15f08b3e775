"""`colo doctor`."""

import sys

import click
import msgspec

from slurm_colo.admin.doctor import CHECKS, examine
from slurm_colo.admin.doctor.facts import Facts
from slurm_colo.admin.doctor.finding import Finding
from slurm_colo.cli.common import json_option, node_option
from slurm_colo.model import printable

_EXIT_STATUS = {"ok": 0, "skipped": 0, "warning": 1, "broken": 2}
_COLOURS = {"ok": "green", "warning": "yellow", "broken": "red"}


@click.command("doctor")
@node_option
@json_option
def command(node: str | None, as_json: bool) -> None:
    """Check the installation, and give the fix for each fault.

    Exits with 0 if all is fine, 1 after a warning, and 2 if something is broken.
    """
    findings = []
    for finding in examine(Facts(node)):
        findings.append(finding)
        if not as_json:
            _show(finding)
    status = max(_EXIT_STATUS[finding.level] for finding in findings)
    if as_json:
        report = {"status": ("ok", "warning", "broken")[status], "findings": findings}
        click.echo(msgspec.json.format(msgspec.json.encode(report)))
    sys.exit(status)


def _show(finding: Finding) -> None:
    level = click.style(f"{finding.level:8}", fg=_COLOURS.get(finding.level))
    width = max(map(len, CHECKS))
    click.echo(f"{level}{finding.check:{width}}  {printable(finding.message)}")
    if finding.fix:
        click.echo(f"{'fix':>{8 + width}}: {printable(finding.fix)}")
