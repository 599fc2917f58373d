# The public names of `saco`. lazy_loader reads this file at run time, and imports each name on first use.

from . import censor as censor
from . import infinity as infinity
from . import study as study
from .books.book import Book as Book
from .books.classification import check_pictures as check_pictures
from .calibration.pipeline import build_book as build_book
from .calibration.pipeline import calibrate_book as calibrate_book
from .core.errors import SacoError as SacoError
from .core.errors import SafetyError as SafetyError
from .engine.generation import Generation as Generation
from .engine.generation import Verdict as Verdict
from .engine.hooks import HiddenStateKey as HiddenStateKey
from .engine.hooks import Step as Step
from .engine.loading import load as load
from .engine.loop import Drawing as Drawing
from .engine.method import Method as Method
from .engine.model import Model as Model
from .engine.sampler import Sampler as Sampler
from .methods.base import Materials as Materials
from .methods.base import Needs as Needs
from .methods.base import Recipe as Recipe
from .methods.baselines.negative import NegativePrompt as NegativePrompt
from .methods.baselines.slvar import SLVAR as SLVAR
from .methods.baselines.word_filter import WordFilter as WordFilter
from .methods.finetuning.checkpoint import Checkpoint as Checkpoint
from .methods.finetuning.evar import EVAR as EVAR
from .methods.finetuning.tuning import Tuned as Tuned
from .methods.rewind.method import Rewind as Rewind
from .methods.saco import SaCo as SaCo
from .methods.scale_erasure import ScaleErasure as ScaleErasure
from .methods.scale_erasure import Selection as Selection
from .report.results import Results as Results
from .report.results import load_results as load_results
from .scorers.base import DetectorJudge as DetectorJudge
from .scorers.base import Rater as Rater

__version__: str
