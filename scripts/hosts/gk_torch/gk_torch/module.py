"""Any layer of Lua's as a torch.nn.Module."""

from typing import Any

import torch

from .interpreter import FOLDER, Device, Source, lua, run_script
from .op import Fake, apply, cast
from .values import LuaValue

_take_apart = lua(FOLDER / "layer.lua")


class Module(torch.nn.Module):
    """The layer that `source` gives, which is run as by `gk_torch.lua`.

    Its parameters and buffers become this module's, under the names of gk's `state()`. Under
    autocast its float inputs are cast. `random` and `fake` are as for Op, but in training mode it
    may always draw.
    """

    def __init__(
        self,
        source: Source,
        *arguments: Any,
        device: Device = None,
        random: bool = False,
        fake: Fake | None = None,
    ) -> None:
        super().__init__()
        device = torch.get_default_device() if device is None else device
        lua("gk.seed(...)", int(torch.randint(1 << 62, (), device="cpu")))
        parts = run_script(source, arguments, device, _take_apart)
        lua("collectgarbage()")  # or Lua would keep the parameters' first memory after a move
        self._description: str = parts["description"]
        self._op: LuaValue = parts["op"]
        self._random, self._fake = random, fake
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

    def _tensor(self, path: list[str]) -> torch.Tensor:
        found: Any = self
        for key in path:
            found = getattr(found, key)
        return found

    def _expect(self, tensors: Any, training: bool, *arguments: Any) -> Any:
        if self._fake is None:
            return None
        y, unchanged = self._fake(*arguments), [False for _, is_buffer in self._slots if is_buffer]
        return [y, *unchanged] if unchanged else y

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """The op gets copies of the buffers, since it saves its inputs and they change after it."""
        tensors, buffers = [], []
        for path, is_buffer in self._slots:
            tensor = self._tensor(path)
            tensors.append(tensor.clone() if is_buffer else tensor)
            buffers += [tensor] if is_buffer else []
        call = (self._op, tensors, self.training, *[cast(x) for x in arguments])
        is_random = self._random or self.training
        result = apply((*call, options) if options else call, is_random, self._expect)
        if not buffers:
            return result
        for buffer, value in zip(buffers, result[1:], strict=True):
            if isinstance(value, torch.Tensor):
                buffer.copy_(value.detach())
        return result[0]

    def __repr__(self) -> str:
        return f"gk_torch.Module({self._description})"
