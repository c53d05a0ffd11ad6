from .checking import check as check
from .cvae import CVAE as CVAE
from .wrapped import wrap as wrap
