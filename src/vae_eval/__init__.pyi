from . import datasets as datasets
from . import get as get
from . import metrics as metrics
from . import models as models
from . import pl as pl
from . import pp as pp
from . import protocol as protocol
from . import results as results
from . import tl as tl
from ._settings import settings as settings
from .report import report as report

__version__: str
