# This package's part of the Python API, which `import captioner` offers.
from .base.errors import (
    CaptionerError as CaptionerError,
    Error as Error,
    ExtractError as ExtractError,
    SettingsError as SettingsError,
)
from .checks import check_extractor as check_extractor
from .formats.exporting import ExportResult as ExportResult, export_features as export_features
from .formats.importing import ImportResult as ImportResult, import_features as import_features
from .images.decoding import ImageError as ImageError
from .store import FeatureStore as FeatureStore
from .store.upkeep import (
    Compaction as Compaction,
    Verification as Verification,
    compact_store as compact_store,
    verify_store as verify_store,
)
