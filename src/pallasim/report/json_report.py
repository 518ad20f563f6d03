"""A check as one JSON object. docs/check.md describes its fields."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pallasim.report.verdicts import Row, Visit, chips_of_findings, chips_of_remarks, rows_of


def render(visits: Sequence[Visit], passed: bool) -> str:
    verdicts = [verdict for visit in visits for verdict in visit.verdicts]
    report = {
        "passed": passed,
        "devices": {visit.chip: {"complete": not visit.status, "exit_status": visit.status} for visit in visits},
        "kernels": [*map(_kernel, rows_of(verdicts))],
        "findings": [asdict(finding) | {"devices": chips} for finding, chips in chips_of_findings(verdicts)],
        "remarks": [asdict(remark) | {"devices": chips} for remark, chips in chips_of_remarks(visits).items()],
    }
    return json.dumps(report, indent=2)


def _kernel(row: Row) -> dict[str, Any]:
    codes = {chip: [finding.code for finding in findings] for chip, findings in row.findings.items()}
    return {"name": row.kernel, "file": row.site.file, "line": row.site.line, "operands": row.operands, "codes": codes}
