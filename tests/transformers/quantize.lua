-- For quantized.py: quantises a tiny model of each architecture as it loads, and saves it into the
-- folder arg[1], with its logits. transformers widens only matrices whose blocks are all alike, so
-- every stored size is under 128 or a multiple of it.
local gk = require("gk")

local models = dofile((arg[0]:match("(.*)/") or ".") .. "/../support/models.lua")

local SIZES = { hidden_size = 256, intermediate_size = 128, initializer_range = 0.05 }

-- transformers does not read Granite's quantised experts.
local TARGETS = { granitemoe = { "attention" } }

local function write(architecture, format)
  local source, folder = arg[1] .. "/float", ("%s/%s-%s"):format(arg[1], architecture, format)
  SIZES.head_dim = architecture ~= "deepseek_v3" and architecture ~= "olmoe" and 64 or nil
  models.write(source, architecture, SIZES)
  local model, ids =
    gk.models.load(source, { quantize = format, targets = TARGETS[architecture] }),
    gk.randint(50, { 2, 9 })
  model:save(folder)
  gk.save(folder .. "/want", { ids = ids:to("i64"), logits = model(ids) })
end

for _, architecture in ipairs(models.ARCHITECTURES) do
  write(architecture, architecture == "gpt_oss" and "mxfp4" or "fp8")
end
