-- Samples for tensors, groups and sparse tensors.
local common = require("misuse.samples.common")
local inputs = require("support.inputs")

local call = inputs.call
local add, add_under, given = common.add, common.add_under, common.given
local floats, x, row = common.floats, common.x, common.row
local s, groups, ctx = common.s, common.groups, common.ctx

add("gk.tensor", given({ { 1, 2 }, { 3, 4 } }), given(2, { dtype = "u8" }))
add("gk.zeros gk.ones gk.empty gk.rand gk.randn", given({ 3, 4 }))
add("gk.full", given({ 3, 4 }, 2))
add("gk.arange", given(5), given(1, 9, 2))
add_under("gk", "zeros_like ones_like empty_like rand_like randn_like", given(x))
add("gk.full_like", given(x, 2))
add("gk.eye", given(3, 4))
add("gk.linspace", given(0, 1, 5))
add("gk.randperm", given(5))
add("tensor.index_copy_", given(x, 2, { 3, 0 }, floats(3, 2)))
add("gk.randint", given(5, { 3, 4 }))
add("tensor.to", given(x, "bf16"))
add("info.__tostring", given(call("info")))
add("ctx.__index", given(ctx, "indices"))
add("ctx.__close ctx.__gc ctx.__tostring", given(ctx))
add_under("tensor", "shape numel dtype device totable clone contiguous free", given(x))
add_under("tensor", "nbytes is_quantized", given(x))
add(
  "tensor.parts",
  given(call("quantize", x, "fp8")),
  given(call("quantize", floats(2, 32), "mxfp4"))
)
add_under("tensor", "__len __tostring __close __gc", given(x))
add_under("tensor", "size __index", given(x, 2))
add("tensor.item", given(floats(1)))
add("tensor.__newindex", given(x, 2, row), given(x, { { 1, 2 }, 3 }, 0))
add("tensor.copy_", given(x, row), given(x, { 1, 2, 3, 4 }))
add("tensor.fill_", given(x, 2))
add("tensor.narrow", given(x, 2, 2, 3))
add("tensor.transpose", given(x, 1, 2))
add("tensor.permute", given(x, { 2, 1 }))
add("tensor.reshape", given(x, { 2, -1 }))
add("tensor.expand", given(x, { 2, 3, 4 }))
add_under("tensor", "add_ sub_ mul_ div_", given(x, row))
add("gk.allclose", given(x, row))
add("groups.__index", given(groups, "sizes"))
add_under("groups", "__newindex __tostring __close __gc", given(groups))
add_under("sparse", "layout blocks shape dtype device free __tostring __close __gc", given(s))
add("sparse.to", given(s, "bf16"))
