"""Any layer of Lua's as a torch.nn.Module."""

from typing import Any

import torch

from .interpreter import FOLDER, Device, Source, lua, run_script
from .op import Fake, apply, cast
from .values import Buffer, LuaValue

_take_apart = lua(FOLDER / "layer.lua")


class Module(torch.nn.Module):
    """The layer that `source` gives, which is run as by `gk_torch.lua`.

    Its parameters and buffers become this module's, under the names of gk's `state()`. Under
    autocast its float inputs are cast. `fake` is as for Op.
    """

    def __init__(
        self, source: Source, *arguments: Any, device: Device = None, fake: Fake | None = None
    ) -> None:
        super().__init__()
        device = torch.get_default_device() if device is None else device
        parts = run_script(source, arguments, device, _take_apart)
        lua("collectgarbage()")  # or Lua would keep the parameters' first memory after a move
        self._description: str = parts["description"]
        self._op: LuaValue = parts["op"]
        self._fake = fake
        self._slots = [self._add(**tensor) for tensor in parts["tensors"]]

    def _add(self, name: str, kind: str, value: torch.Tensor) -> tuple[list[str], bool]:
        path, owner = name.split("."), self
        for key in path[:-1]:
            if key not in owner._modules:
                owner.add_module(key, torch.nn.Module())
            owner = getattr(owner, key)
        is_buffer = kind in ("buffer", "transient")
        if is_buffer:
            owner.register_buffer(path[-1], value, persistent=kind == "buffer")
        else:
            owner.register_parameter(path[-1], torch.nn.Parameter(value, kind == "parameter"))
        return path, is_buffer

    def _tensor(self, path: list[str], is_buffer: bool) -> Any:
        found: Any = self
        for key in path:
            found = getattr(found, key)
        return Buffer(found) if is_buffer else found

    def _expect(self, tensors: Any, training: bool, *arguments: Any) -> Any:
        return None if self._fake is None else self._fake(*arguments)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        tensors = [self._tensor(path, is_buffer) for path, is_buffer in self._slots]
        call = (self._op, tensors, self.training, *[cast(x) for x in arguments])
        return apply((*call, options) if options else call, True, self._expect)

    def __repr__(self) -> str:
        return f"gk_torch.Module({self._description})"
