"""The values that pass between Python and Lua, and taking nested ones apart."""

import itertools
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

Self = TypeVar("Self", bound="LuaValue")


class Error(RuntimeError):
    """An error of gk's, or one that a script raised."""

    lua_traceback = ""

    @classmethod
    def from_lua(cls, message: bytes, traceback: bytes) -> "Error":
        """A position in this package's own Lua would tell the user nothing, and is left out."""
        error = cls(re.sub(r"^gk_torch:\d+: ", "", message.decode(errors="replace")))
        error.lua_traceback = traceback.decode(errors="replace")
        return error


class LuaValue:
    """A value that stays in Lua, such as a function. A compiled graph names it by its key."""

    by_key: "weakref.WeakValueDictionary[str, LuaValue]" = weakref.WeakValueDictionary()
    _numbers = itertools.count(1)

    def __init__(self, key: str) -> None:
        self.key = key

    @classmethod
    def owning(cls: type[Self], capsule: object) -> Self:
        value = cls(str(next(cls._numbers)))
        value.__dict__["capsule"] = capsule
        cls.by_key[value.key] = value
        return value

    def __getattr__(self, name: str) -> Any:
        if name != "capsule":
            raise AttributeError(name)
        return self.by_key[self.key].capsule

    def __deepcopy__(self: Self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a value that lives in Lua cannot be pickled; save a state_dict instead")


class Layout(LuaValue):
    """Which elements of a matrix are present. `gk_torch.layout` makes one."""

    def __repr__(self) -> str:
        from .interpreter import lua

        return str(lua("tostring(...)", self))


class Sparse(NamedTuple):
    """A block-sparse tensor: the present blocks of a layout, as [count, block, block]."""

    blocks: torch.Tensor
    layout: Layout


# ---- Templates ----
#
# A template is a value with its tensors taken out. Each tuple in it starts with a tag. Those that
# `flatten` makes are for tracing, and can be written as JSON; native/eager.c makes its own.

Template = Any
TENSOR = ("tensor",)


def flatten(value: Any, tensors: list[torch.Tensor]) -> Template:
    """Appends the value's tensors, those of a dict in the order of its keys.

    A symbolic number becomes a constant of the graph.
    """
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return TENSOR
    if isinstance(value, LuaValue):
        return "layout" if isinstance(value, Layout) else "lua", value.key
    if isinstance(value, (tuple, list)):
        tag = "sparse" if type(value) is Sparse else "list"
        return (tag, *[flatten(item, tensors) for item in value])
    if isinstance(value, dict):
        return ("dict", *[(key, flatten(value[key], tensors)) for key in sorted(value)])
    if isinstance(value, (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)):
        return guard_scalar(value)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    flatten(value, tensors)
    return tensors


def unflatten(template: Template, tensors: Iterator[Any]) -> Any:
    if not isinstance(template, (tuple, list)):
        return template
    tag = template[0]
    if tag == "tensor":
        return next(tensors)
    if tag in ("layout", "lua"):
        return Layout(template[1]) if tag == "layout" else LuaValue(template[1])
    if tag == "dict":
        return {key: unflatten(item, tensors) for key, item in template[1:]}
    items = [unflatten(item, tensors) for item in template[1:]]
    return Sparse(*items) if tag == "sparse" else items


def keys_in(template: Template) -> Iterator[str]:
    """Those of the LuaValues that it names."""
    if not isinstance(template, (tuple, list)):
        return
    if template[0] in ("layout", "lua"):
        yield template[1]
    for item in template[1:]:
        yield from keys_in(item[1] if template[0] == "dict" else item)
