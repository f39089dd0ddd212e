import jax
import pytest
from narrow_cases import float32_products  # noqa: F401

from jaxcast._matmul.routes.task import Machine


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Gives a function that lowers products as for a GPU. The casts stay the platform's own."""

    def pretend(**facts):
        monkeypatch.setattr(Machine, "of", lambda _: Machine("cuda", **facts))
        jax.clear_caches()

    yield pretend
    jax.clear_caches()
