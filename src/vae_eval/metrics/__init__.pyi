from .generated import frechet as frechet
from .generated import mmd as mmd
from .generated import precision_recall as precision_recall
