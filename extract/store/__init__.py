"""The feature store: a folder of immutable LMDB shards. See docs/reference/formats.md."""

from extract.store.manifest import VIEWS, ViewInfo
from extract.store.matching import KeyMatcher
from extract.store.reader import FeatureStore
from extract.store.records import Origin, ViewRecord
from extract.store.writer import StoreWriter

__all__ = ["VIEWS", "FeatureStore", "KeyMatcher", "Origin", "StoreWriter", "ViewInfo", "ViewRecord"]
