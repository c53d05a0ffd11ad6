from .checking import check as check
from .cvae import CVAE as CVAE
from .saved import load as load
from .wrapped import wrap as wrap
