"""Published feature files, in and out of a store. See docs/published-features.md."""

from extract.formats.exporting import ExportResult, export_features
from extract.formats.importing import ImportResult, import_features

__all__ = ["ExportResult", "ImportResult", "export_features", "import_features"]
