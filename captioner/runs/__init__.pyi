from .folder import RunFolder as RunFolder
from .record import RunRecord as RunRecord
from .run import Run as Run
