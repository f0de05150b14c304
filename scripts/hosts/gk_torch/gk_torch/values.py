"""The values that pass between Python and Lua, and taking nested ones apart."""

import itertools
import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch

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
    """Stands for a value that stays in Lua, such as a function. A compiled graph names it by key."""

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


class Buffer(NamedTuple):
    """Marks a tensor that Lua may write to."""

    tensor: torch.Tensor


# ---- Templates ----
#
# A template is a value with its tensors taken out. Each tuple in it starts with a tag, and it holds
# nothing that JSON cannot, but for LuaValues where they are not named by key.

Template = Any
TENSOR = ("tensor",)
_CONSTANTS = (bool, int, float, str, type(None))


def _constant(value: Any) -> Any:
    """Under torch.compile a number may be symbolic. It becomes a constant of the graph."""
    if isinstance(value, (torch.SymBool, torch.SymInt, torch.SymFloat, bool, int, float)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    return value


def _position(key: Any) -> tuple[bool, Any]:
    return isinstance(key, str), key


def flatten(value: Any, tensors: list[torch.Tensor], by_key: bool = False) -> Template:
    """Appends the value's tensors, those of a dict in the order of its keys."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return TENSOR
    if isinstance(value, _CONSTANTS) and not by_key:
        return value
    if isinstance(value, LuaValue):
        tag = "layout" if isinstance(value, Layout) else "lua"
        return (tag, value.key) if by_key else value
    if isinstance(value, (tuple, list)):
        tag = "sparse" if type(value) is Sparse else "buffer" if type(value) is Buffer else "list"
        return (tag, *[flatten(item, tensors, by_key) for item in value])
    if isinstance(value, dict):
        keys = sorted(value, key=_position) if len(value) > 1 else value
        return ("dict", *[(key, flatten(value[key], tensors, by_key)) for key in keys])
    return _constant(value) if by_key else value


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
    return Sparse(*items) if tag == "sparse" else Buffer(*items) if tag == "buffer" else items


def keys_in(template: Template) -> Iterator[str]:
    """Those of the LuaValues that it names."""
    if not isinstance(template, (tuple, list)):
        return
    if template[0] in ("layout", "lua"):
        yield template[1]
    for item in template[1:]:
        yield from keys_in(item[1] if template[0] == "dict" else item)
