import pytest
from botorch.acquisition.multi_objective import logei


@pytest.fixture(autouse=True)
def without_compiled_hypervolume(monkeypatch):
    """BoTorch would build a C++ extension, which takes a minute and changes no value."""
    monkeypatch.setattr(logei, "_try_load_fused_kernel", lambda: None)
