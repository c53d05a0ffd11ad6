from ._hold_out_perturbations import hold_out_perturbations as hold_out_perturbations
from ._split import split as split
from ._variable_genes import variable_genes as variable_genes
