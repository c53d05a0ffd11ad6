"""A verdict on your single-cell VAE: what passed, what failed, why, and what to do."""

import sys

import lazy_loader

# Not lazy: a later first import of the package `report` would replace the function of that name.
from vae_eval.report import report as report

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# To guard that name, lazy_loader gives this module a class that cloudpickle refuses: no function that
# mentions `ve` could then be sent to the workers of Dask or joblib.
sys.modules[__name__].__class__ = type(sys)
__version__ = "0.1.0"
