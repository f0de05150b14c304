-- Samples for whole models.
local add = require("misuse.samples.common").add
local gk = require("gk")
local models = require("support.models")

add("gk.models.new", function()
  return models.config("granitemoe", { num_hidden_layers = 1 }), { dtype = "bf16" }
end)
add("gk.models.load", function(folder)
  models.write(folder .. "/model", "llama", { num_hidden_layers = 1 })
  return folder .. "/model", { dtype = "bf16", device = gk.device(), progress = false }
end)
