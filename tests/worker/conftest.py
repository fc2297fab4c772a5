import math

import pytest


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _any_speed(monkeypatch):
    """No backend pays on models as small as these."""
    from tuner._runtime.fast_path import audit

    monkeypatch.setattr(audit, "_SLOWER", math.inf)


@pytest.fixture(autouse=True, scope="module")
def _one_converter():
    """Starting one for each model would take most of these tests' time."""
    from tuner._runtime.backends.support import conversions
    from tuner._runtime.fast_path import model_guard

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_guard, "end_converter", lambda: None)
        yield
    conversions.end_converter()
