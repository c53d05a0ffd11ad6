"""Bring tensors to NumPy."""

import numpy as np
import torch


def array(tensor: torch.Tensor) -> np.ndarray:
    """Return a tensor as a contiguous float32 array, sharing its memory where possible."""
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()
