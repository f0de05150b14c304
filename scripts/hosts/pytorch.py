"""Calls Lua functions on PyTorch's own tensors, through ctypes and DLPack, and checks the results.

Nothing is copied. On a GPU both libraries work on one stream, so neither waits for the other.

usage: python3 scripts/hosts/pytorch.py build/libgk_lua.so cuda
"""

import argparse
import contextlib
import ctypes
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p, py_object

import torch

SCRIPT = b"""
function experts(x, w, sizes, dy)
  local y, ctx = gk.gmm.forward(x, w, sizes, {act = "silu"})
  local dx, dw = gk.gmm.backward(ctx, dy)
  return y, dx, dw
end

function double_into(out, x)
  out:copy_(x * 2)
end
"""

GK_VALUE_TENSOR = 4
# A capsule keeps a pointer to its name, so these must stay alive.
FRESH, USED = b"dltensor", b"used_dltensor"

capsule_new = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
capsule_rename = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


class Device(ctypes.Structure):
    _fields_ = [("kind", c_int), ("index", c_int)]


class Payload(ctypes.Union):
    _fields_ = [("tensor", c_void_p), ("number", c_int64 * 3)]


class Value(ctypes.Structure):
    _fields_ = [("kind", c_int), ("payload", Payload), ("length", c_size_t)]


class Interpreter:
    """A gk interpreter whose functions take and return torch tensors."""

    def __init__(self, library: str, device: str, stream: int | None) -> None:
        self.gk = gk = ctypes.CDLL(library)
        gk.gk_last_error.restype = gk.gk_interpreter_error.restype = c_char_p
        self.cx, self.lua, place = c_void_p(), c_void_p(), Device()
        if gk.gk_context_create(byref(self.cx)):
            raise MemoryError
        self.check(gk.gk_device_parse(self.cx, device.encode(), byref(place)))
        if stream is not None:
            self.check(gk.gk_set_stream(self.cx, place, c_void_p(stream)))
        self.check(gk.gk_set_default_device(self.cx, place))
        if gk.gk_interpreter_create(self.cx, None, byref(self.lua)):
            raise MemoryError

    def close(self) -> None:
        self.gk.gk_interpreter_close(self.lua)
        self.gk.gk_context_release(self.cx)

    def check(self, status: int) -> None:
        if status:
            raise RuntimeError(self.gk.gk_last_error(self.cx).decode())

    def check_script(self, status: int) -> None:
        if status:
            raise RuntimeError(self.gk.gk_interpreter_error(self.lua).decode())

    def run(self, name: str, source: bytes) -> None:
        length = c_size_t(len(source))
        self.check_script(self.gk.gk_interpreter_run(self.lua, name.encode(), source, length))

    def call(self, function: str, *tensors: torch.Tensor, results: int) -> list[torch.Tensor]:
        given, returned = (Value * len(tensors))(), (Value * results)()
        try:
            for i, tensor in enumerate(tensors):
                given[i] = self.from_torch(tensor)
            status = self.gk.gk_interpreter_call(
                self.lua, function.encode(), given, len(given), returned, results
            )
        finally:
            for value in given:
                self.gk.gk_tensor_release(c_void_p(value.payload.tensor))
        self.check_script(status)
        return [self.to_torch(value) for value in returned]

    def from_torch(self, tensor: torch.Tensor) -> Value:
        capsule, out = torch.utils.dlpack.to_dlpack(tensor.detach()), c_void_p()
        managed = c_void_p(capsule_pointer(capsule, FRESH))
        self.check(self.gk.gk_tensor_from_dlpack(self.cx, managed, byref(out)))
        capsule_rename(capsule, USED)  # gk calls the deleter now
        return Value(GK_VALUE_TENSOR, Payload(out))

    def to_torch(self, value: Value) -> torch.Tensor:
        if value.kind != GK_VALUE_TENSOR:
            raise TypeError("a result is not a tensor")
        tensor, managed = c_void_p(value.payload.tensor), c_void_p()
        self.check(self.gk.gk_tensor_to_dlpack(self.cx, tensor, byref(managed)))
        return torch.utils.dlpack.from_dlpack(capsule_new(managed, FRESH, None))


def check_experts(lua: Interpreter, device: str, dtype: torch.dtype, tolerance: float) -> None:
    sizes = [100, 0, 28, 256]
    x = torch.randn(sum(sizes), 64, device=device, dtype=dtype)
    w = torch.randn(len(sizes), 64, 128, device=device, dtype=dtype) / 8
    dy = torch.randn(sum(sizes), 128, device=device, dtype=dtype)
    got = lua.call("experts", x, w, torch.tensor(sizes, device=device), dy, results=3)

    x, w = x.double().requires_grad_(), w.double().requires_grad_()
    y = torch.nn.functional.silu(torch.cat([rows @ w[g] for g, rows in enumerate(x.split(sizes))]))
    wanted = [y.detach(), *torch.autograd.grad(y, [x, w], dy.double())]
    for name, ours, theirs in zip(["y", "dx", "dw"], got, wanted, strict=True):
        error = float((ours - theirs).norm() / theirs.norm())
        print(f"{dtype} {name}: relative error {error:.1e}")
        assert error < tolerance


def check_destination(lua: Interpreter, device: str) -> None:
    x, out = torch.randn(3, 5, device=device), torch.zeros(5, 3, device=device)
    lua.call("double_into", out.T, x, results=0)
    assert torch.equal(out.T, x * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="the path of libgk_lua.so")
    parser.add_argument("device", help="cpu, cuda or cuda:N")
    options = parser.parse_args()

    torch.manual_seed(0)
    stream = None if options.device == "cpu" else torch.cuda.Stream(options.device)
    handle = None if stream is None else stream.cuda_stream
    lua = Interpreter(options.library, options.device, handle)
    with contextlib.closing(lua), torch.cuda.stream(stream):
        lua.run("example", SCRIPT)
        check_experts(lua, options.device, torch.float32, 1e-5)
        check_experts(lua, options.device, torch.bfloat16, 1e-2)
        check_destination(lua, options.device)
    print("gk agrees with PyTorch on", options.device)


if __name__ == "__main__":
    main()
