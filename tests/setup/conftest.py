from tests.protocol.conftest import adata, linear_gaussian, model, trained  # noqa: F401
