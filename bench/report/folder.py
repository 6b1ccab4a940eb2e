"""The folder that a report is kept in."""

from datetime import datetime
from pathlib import Path

import msgspec

from bench.errors import BenchError
from bench.report.model import Report


class Folder:
    def __init__(self, path: Path | None) -> None:
        """It is made now, so that a place which cannot be written costs no run."""
        self.path = path or Path("bench-results", f"{datetime.now():%Y-%m-%d-%H%M%S}")
        self.json, self.html = self.path / "report.json", self.path / "report.html"
        if self.json.exists():
            raise BenchError(f"{self.path} holds a report already; give another --out")
        self._made = [each for each in (self.path, *self.path.parents) if not each.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.json.touch()
            self.json.unlink()
        except OSError as error:
            raise BenchError(f"cannot write to {self.path}: {error.strerror}") from None

    def save(self, report: Report) -> None:
        write_whole(self.json, msgspec.json.format(msgspec.json.encode(report)) + b"\n")

    def remove_if_empty(self) -> None:
        for folder in self._made:
            if not any(folder.iterdir()):
                folder.rmdir()


def write_whole(path: Path, data: bytes) -> None:
    """Or not at all."""
    partial = path.with_suffix(".partial")
    partial.write_bytes(data)
    partial.replace(path)


def write_page(report: Report, html: Path) -> None:
    """The lead chart also goes into a file of its own, for a slide or a README."""
    # matplotlib takes a second to import.
    from bench.report import bars, charts, page

    savings = charts.savings(report)
    arms = None if savings else bars.per_turn(report)
    html.write_text(page.render(report, savings, arms), encoding="utf-8")
    if lead := savings or arms:
        html.with_suffix(".svg").write_text(lead, encoding="utf-8")
