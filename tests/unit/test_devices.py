"""GPUs that the driver counts and torch cannot use."""

import pytest
import torch

from deca_ds.errors import ConfigError
from deca_ds.world import devices


def test_they_are_refused_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match=r"2 GPU.*driver is too old.*DS_ACCELERATOR=cpu"):
        devices.claim(0)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert devices.claim(0) == torch.device("cpu")
