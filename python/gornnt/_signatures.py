"""Shows a function's ``**options`` as keyword arguments, in ``help`` and in ``inspect.signature``."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args

from ._options import OPTIONS, TYPES, names

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The options of each decorated function, by its qualified name.
_ACCEPTED: dict[str, tuple[str, ...]] = {}


def _describe(function: Callable[..., Any], described: list[str]) -> str:
    """Adds the options' descriptions to the docstring, apart from those for which it has its own."""
    own = inspect.cleandoc(function.__doc__ or "")
    lines = [
        textwrap.fill(
            f"{name}: {OPTIONS[name].description}", 100, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
        for name in described
        if f"\n    {name}: " not in own
    ]
    return "\n".join([own, "", "Options:", *lines])


def _show(function: _Function, default: Callable[[str], Any]) -> _Function:
    signature = inspect.signature(function)
    *parameters, options = signature.parameters.values()
    accepted = _ACCEPTED[function.__qualname__] = names(get_args(options.annotation)[0])
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default(name), annotation=TYPES[name])
        for name in accepted
    ]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__doc__ = _describe(function, [p.name for p in parameters if p.name in OPTIONS])
    return function


def takes_options(function: _Function) -> _Function:
    """For a function whose last parameter is ``**options: Unpack[Group]``.

    The function is not wrapped, which would cost every call time. It calls :func:`check_names` itself.
    """
    return _show(function, lambda name: OPTIONS[name].default)


def takes_overrides(function: _Function) -> _Function:
    """The same, for options that replace those of a batch or a model. None leaves one as it is."""
    return _show(function, lambda name: None)


def check_names(function: str, options: Mapping[str, Any]) -> None:
    """Refuses an unknown keyword argument, as Python would."""
    accepted = _ACCEPTED[function]
    for name in options:
        if name not in accepted:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def overridden(options: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {**options, **{name: value for name, value in overrides.items() if value is not None}}
