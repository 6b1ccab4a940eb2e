"""What a check found, and the report of them all."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec

# A fault has a fix that the operator should apply. A warning is a cost that may be worth its price.
Level = Literal["ok", "skipped", "warning", "fault"]


class Finding(NamedTuple):
    check: str
    level: Level
    message: str
    fix: str | None = None
    # A replica's URL or a model's name.
    subject: str = ""


def about(subject: str, findings: Sequence[Finding]) -> list[Finding]:
    return [finding._replace(subject=subject) for finding in findings]


def has_fault(findings: Sequence[Finding]) -> bool:
    return any(finding.level == "fault" for finding in findings)


def as_json(findings: Sequence[Finding]) -> str:
    report = {"ok": not has_fault(findings), "findings": [finding._asdict() for finding in findings]}
    return msgspec.json.format(msgspec.json.encode(report)).decode()


def as_text(findings: Sequence[Finding]) -> str:
    lines = []
    for subject, group in groupby(findings, lambda finding: finding.subject):
        lines.append(subject)
        for finding in group:
            lines.append(f"  {finding.level:<8} {finding.check:<13} {finding.message}")
            if finding.fix:
                lines.append(f"{'':<25}Fix: {finding.fix}")
        lines.append("")
    levels = Counter(finding.level for finding in findings)
    lines.append(f"Faults: {levels['fault']}. Warnings: {levels['warning']}. Skipped: {levels['skipped']}.")
    # Names and errors come from the replicas, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else "\ufffd" for c in line) for line in lines)
