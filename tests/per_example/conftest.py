import pytest

from optax_clip._per_example import _products


@pytest.fixture
def whatever_it_costs(monkeypatch):
    """Keeps factors wherever they are found, so that tiny weights can test them."""
    monkeypatch.setattr(_products, "_is_cheaper", lambda *_: True)
