"""One self-contained HTML page of scores, training curves and captions."""

from pipelines.report.job import ReportResult, write_report

__all__ = ["ReportResult", "write_report"]
