-- GroupNorm with SiLU in 32 groups, on bf16 NHWC images of a diffusion model's UNet and VAE, and
-- on a large f32 batch of vectors, whose groups are tiny.
local gk = require("gk")

local SHAPES = {
  { 2, 64, 64, 320 },
  { 2, 16, 16, 1280 },
  { 16, 64, 64, 320 },
  { 32, 32, 32, 640 },
  { 32, 16, 16, 2560 },
  { 4, 128, 128, 512 },
  { 1, 1024, 1024, 128 },
  { 65536, 512, dtype = "f32" },
}

---@param bench bench.Bench
---@param name string
---@param shape table the sizes, and a dtype unless it is bf16
local function run(bench, name, shape)
  local sizes, like = { table.unpack(shape) }, { dtype = shape.dtype or "bf16" }
  local x, dy = gk.randn(sizes, like), gk.randn(sizes, like)
  local weight, bias = gk.randn({ x:size(-1) }, like), gk.randn({ x:size(-1) }, like)
  local bytes = x:numel() * (shape.dtype == "f32" and 4 or 2)
  local function forward()
    return gk.group_norm.forward(x, 32, weight, bias, { act = "silu" })
  end

  bench.time(name .. "/fwd", forward, { bytes = 2 * bytes })
  local _, ctx = forward()
  bench.time(name .. "/bwd", function()
    gk.group_norm.backward(ctx, dy)
  end, { bytes = 3 * bytes })
end

---@param bench bench.Bench
return function(bench)
  for _, shape in ipairs(SHAPES) do
    local name = "group_norm/"
      .. table.concat(shape, "x")
      .. (shape.dtype and "-" .. shape.dtype or "")
    if bench.wants(name .. "/fwd", name .. "/bwd") then
      gk.scope(run, bench, name, shape)
    end
  end
end
