-- The names that several architectures give to the tensors of an expert block.
local namings = {}

---An architecture may have several: transformers 5 fuses the experts in memory, and saves them so
---with save_original_format=False.
---@class gk.ExpertNaming
---@field block string inside the layer; the other names are inside the block
---@field router string without ".weight"
---@field each string[]? the gate, value and down matrices of an expert that is stored by itself
---@field up string? or else all experts in one tensor
---@field down string?
---@field is_interleaved boolean? both are transposed, and gates and values take turns in `up`

---@param block string
---@param router string
---@return gk.ExpertNaming
function namings.fused(block, router)
  return { block = block, router = router, up = "experts.gate_up_proj", down = "experts.down_proj" }
end

namings.FUSED = namings.fused("mlp", "gate")

---@type gk.ExpertNaming
namings.EACH = { block = "mlp", router = "gate", each = { "gate_proj", "up_proj", "down_proj" } }

return namings
