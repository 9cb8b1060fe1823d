# This package's part of the Python API, which `import captioner` offers.
from .base.errors import (
    CaptionerError as CaptionerError,
    Error as Error,
    ExtractError as ExtractError,
    SettingsError as SettingsError,
)
from .checks import check_extractor as check_extractor
from .formats import (
    ExportResult as ExportResult,
    ImportResult as ImportResult,
    export_features as export_features,
    import_features as import_features,
)
from .images import ImageError as ImageError
from .store import FeatureStore as FeatureStore
from .store.compaction import Compaction as Compaction, compact_store as compact_store
from .store.verification import Verification as Verification, verify_store as verify_store
