"""Tools: each evaluates a model or an embedding, stores its result in `uns` and returns it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
