from ._pbmc import pbmc as pbmc
from ._simulate_counts import simulate_counts as simulate_counts
from ._simulate_multimodal import simulate_multimodal as simulate_multimodal
from ._simulate_screen import simulate_screen as simulate_screen
