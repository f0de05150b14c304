-- Samples for reading and writing files.
local common = require("misuse.samples.common")
local gk = require("gk")

local add, x, causal = common.add, common.x, common.causal
local s = common.s

add("gk.save", function(folder)
  return folder .. "/out.safetensors", { x = x(), s = s() }, { metadata = { a = "b" } }
end)
add("gk.load gk.inspect", function(folder)
  gk.save(folder .. "/in.safetensors", { x = x(), s = s() })
  return folder .. "/in.safetensors", { only = { "x", "s" } }
end)
local function quantized()
  return { a = gk.quantize(x(), "fp8"), b = gk.quantize(gk.ones({ 2, 32 }), "mxfp4") }
end
add("gk.save", function(folder)
  return folder .. "/out.safetensors", quantized()
end)
add("gk.load gk.inspect", function(folder)
  gk.save(folder .. "/in.safetensors", quantized())
  return folder .. "/in.safetensors", { quantized = true }
end)
add("gk.save", function(folder)
  return folder .. "/out.npz", { x = x() }, { compress = true }
end)
add("gk.load gk.inspect", function(folder)
  gk.save(folder .. "/in.npz", { x = x() })
  return folder .. "/in.npz", { only = { "x" } }
end)
add("gk.csv.save", function(folder)
  local columns = { "a", { name = "b", labels = { "no", "yes" } } }
  return folder .. "/out.csv", gk.ones({ 3, 2 }), { columns = columns, decimal = "," }
end)
add("gk.csv.load", function(folder)
  gk.csv.save(folder .. "/in.csv", x(), { columns = { "a", "b", "c", "d" } })
  local options = { columns = { "a", 2 }, labels = { -1 }, missing = { "-" }, skip = 0, rows = 2 }
  options.delimiter, options.decimal, options.encoding, options.header = ",", ".", "UTF-8", true
  return folder .. "/in.csv", options
end)
add("gk.json.array", function()
  return { 1 }
end)
add("gk.json.decode", function()
  return '{"a": [1, 2.5, null, "text"]}', { omit_null = true }
end)
add("gk.json.encode", function()
  return { a = { 1, 2.5, "text" } }, { indent = 2 }
end)
add("gk.json.save", function(folder)
  return folder .. "/out.json", { a = { 1 } }, { indent = 2 }
end)
add("gk.json.load gk.json.lines", function(folder)
  gk.json.save(folder .. "/in.json", { a = { 1 } })
  return folder .. "/in.json", { omit_null = true }
end)
add("gk.png.save", function(folder)
  return folder .. "/out.png", x(), { size = 16, min = -1, max = 1, mode = "hwc", reduce = "mean" }
end)
add("gk.png.save", function(folder)
  return folder .. "/out.png", s(), { size = 16, colormap = "gray" }
end)
add("layout.save_svg", function(folder)
  return causal(), folder .. "/out.svg"
end)
add("gk.nn.MoE.load", function(folder)
  local config <close> = assert(io.open(folder .. "/config.json", "w"))
  config:write('{"model_type": "mixtral"}')
  gk.save(folder .. "/model.safetensors", {
    ["a.mlp.gate.weight"] = x(),
    ["a.mlp.experts.gate_up_proj"] = gk.ones({ 3, 12, 4 }),
    ["a.mlp.experts.down_proj"] = gk.ones({ 3, 4, 6 }),
  })
  return folder, "a"
end)
