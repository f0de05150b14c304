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
