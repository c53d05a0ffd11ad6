from .cvae import CVAE as CVAE
from .wrapped import wrap as wrap
