"""Runs other code inside a module's `__call__`, where ZeRO-3 and FSDP2 have made its weights whole."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


def install(module: nn.Module) -> None:
    """Let `module(*args, via=f)` run `f(module, *args)`. Any other call is as before."""
    module.forward = MethodType(forward, module)


def is_installed(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is forward


def is_foreign(module: nn.Module) -> bool:
    """Whether something else has put its own code in the place of the class's `forward`."""
    return getattr(module.forward, "__func__", None) not in (forward, type(module).forward)


def forward(module: nn.Module, *args: Any, via: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs) if via is None else via(module, *args)
