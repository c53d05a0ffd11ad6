from tests.labels.conftest import adata, bare, linear_model  # noqa: F401
