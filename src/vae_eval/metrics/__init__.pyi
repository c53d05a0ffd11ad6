from .alignment import foscttm as foscttm
from .alignment import recall_at_k as recall_at_k
from .generated import frechet as frechet
from .generated import mmd as mmd
from .generated import precision_recall as precision_recall
