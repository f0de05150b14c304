-- Samples for whole models.
local common = require("misuse.samples.common")
local gk = require("gk")
local inputs = require("support.inputs")
local models = require("support.models")

local add, given, call = common.add, common.given, inputs.call

add("gk.models.new", function()
  return models.config("granitemoe", { num_hidden_layers = 1 }), { dtype = "bf16" }
end)
add("gk.models.load", function(folder)
  models.write(folder .. "/model", "llama", { num_hidden_layers = 1 })
  return folder .. "/model", { dtype = "bf16", device = gk.device(), progress = false }
end)

local SMALL = { num_hidden_layers = 1, vocab_size = 5, hidden_size = 8, intermediate_size = 2 }
local model = call("models.new", models.config("mixtral", SMALL))
local ids, causal = inputs.below(5, { 1, 3 }), call("layout.causal", { rows = 3, block = 4 })

local function layer(name, new, ...)
  local forward = given(new, ...)
  add(name .. ".forward", forward)
  add(name .. ".backward", function()
    local self = new()
    return self, common.backward_arguments(self.forward, self, select(2, forward()))
  end)
  add(name .. ".settings", given(new))
end

layer("Decoder", model, ids, { labels = ids, layout = causal })
add("Decoder.generate", given(model, { { 1, 2 }, { 3 } }, { max_tokens = 2, seed = 1, stop = {} }))
add("Decoder.decode_paged", function()
  local cache = gk.nn.PagedCache(1, { page = 4 })
  cache:reserve({ 1 }, 3)
  return model(), ids(), cache
end)
add("Decoder.save", function(folder)
  return model(), folder .. "/saved", { dry_run = true }
end)

local block = call(function()
  return model().blocks[1]
end)
layer("Block", block, common.floats(1, 3, 8), causal)
add("Block.cache", given(block, 1, 3))
add("Block.decode", function()
  local self = block()
  return self, gk.rand({ 1, 3, 8 }), causal(), self:cache(1, 3)
end)
