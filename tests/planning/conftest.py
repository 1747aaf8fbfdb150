from tests.training.conftest import inputs  # noqa: F401
