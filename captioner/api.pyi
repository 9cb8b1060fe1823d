# This package's part of the Python API, which `import captioner` offers.
from .checks import ModelCheckError as ModelCheckError, check_model as check_model
from .data.caption_files.reader import read_captions as read_captions
from .evaluation.evaluator import Evaluation as Evaluation
from .evaluation.saving import save_evaluation as save_evaluation
from .evaluation.tuning import sweep as sweep
from .metrics.chair import Chair as Chair
from .metrics.contract import Scores as Scores
from .metrics.diversity import Diversity as Diversity
from .metrics.frequencies import write_frequencies as write_frequencies
from .metrics.naming import Naming as Naming
from .metrics.results import ScoredResults as ScoredResults, score_results as score_results
from .metrics.scoring import score_captions as score_captions
from .runs import RunFolder as RunFolder
from .training.job import TrainingResult as TrainingResult, train as train
from .training.log import TrainingEvent as TrainingEvent
