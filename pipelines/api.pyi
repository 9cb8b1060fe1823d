# This package's part of the Python API, which `import captioner` offers.
from .bundles.writing import BundleResult as BundleResult, write_bundle as write_bundle
from .captioning.attention_figure import draw_attention as draw_attention
from .captioning.batch.job import (
    CaptioningResult as CaptioningResult,
    caption_images as caption_images,
)
from .captioning.caption import Attention as Attention, Candidate as Candidate, Caption as Caption
from .captioning.captioner import Captioner as Captioner
from .diagnosis import Diagnosis as Diagnosis, Finding as Finding, doctor as doctor
from .extraction import ExtractionResult as ExtractionResult, extract_features as extract_features
from .inspection import describe as describe, list_contents as list_contents
from .report.job import ReportResult as ReportResult, write_report as write_report
from .scoring.comparison import Compared as Compared, compare as compare
from .scoring.evaluation import evaluate as evaluate
from .siglip.agreement import Siglip as Siglip
from .siglip.clip_score import Clip as Clip
from .study.job import StudyResult as StudyResult, run_study as run_study
