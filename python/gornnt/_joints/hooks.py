"""Tells a user's hooks and methods from those of the libraries that are known to be harmless."""

import functools
from collections.abc import Container, Iterable
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torch_module

# These gather sharded parameters, compute a weight from its parts, or note which module is running. None
# of them looks at a module's inputs or outputs.
_HARMLESS = (
    "deepspeed.runtime.",
    "deepspeed.utils.nvtx",
    "torch.distributed.",
    "torch.nn.utils.",
    "torch.utils.module_tracker",
)


def _global_hooks() -> list[Any]:
    return [
        *torch_module._global_forward_pre_hooks.values(),
        *torch_module._global_forward_hooks.values(),
        *torch_module._global_backward_pre_hooks.values(),
        *torch_module._global_backward_hooks.values(),
    ]


def own_hooks(module: Module) -> list[Any]:
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def _are_harmless(hooks: list[Any]) -> bool:
    for hook in hooks:
        function = hook.func if isinstance(hook, functools.partial) else hook
        if not str(getattr(function, "__module__", "")).startswith(_HARMLESS):
            return False
    return True


def users_hook(modules: Iterable[Module]) -> str | None:
    """Says where there is a hook that may look at what these modules compute, if there is one."""
    if not _are_harmless(_global_hooks()):
        return "a global module hook is registered"
    for module in modules:
        if not _are_harmless(own_hooks(module)):
            return f"{type(module).__name__} has hooks"
    return None


def is_from(function: object, packages: str | tuple[str, ...]) -> bool:
    """Whether a function's code lies in a package. __module__ cannot tell, as functools.wraps copies it."""
    return str(getattr(function, "__globals__", {}).get("__name__", "")).startswith(packages)


def has_method_from(module: Module, method: str, packages: str | tuple[str, ...]) -> bool:
    """Whether a method is a package's own, and not one that a subclass or the instance has replaced."""
    return method not in vars(module) and is_from(getattr(type(module), method, None), packages)


def runs_code_of(module: Module, packages: str | tuple[str, ...]) -> bool:
    """Whether calling a module runs a package's own forward, hooks apart."""
    return has_method_from(module, "forward", packages) and is_from(type(module).__call__, "torch.")


def is_known(module: Module, *more: str) -> bool:
    """Whether a module is from a library whose layers compute their output and do nothing else with it."""
    packages = "torch.", "peft.", "bitsandbytes.", "torchao.", "gornnt.", *more
    return runs_code_of(module, packages)


def class_name(kind: type) -> str:
    """A class's top-level package and its name."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def known_base(module: Module, names: Container[str], method: str) -> type | None:
    """The module's base class with one of these `class_name`s, if that method is still its package's own."""
    for base in type(module).__mro__:
        name = class_name(base)
        if name in names and is_from(getattr(base, method, None), name.partition(".")[0]):
            return base
    return None
