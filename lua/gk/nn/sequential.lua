-- Layers and ops, one after the other.
local gk, internal = ...
local calls = internal.load("nn/calls")
local check = internal.load("check")
local plain = internal.load("nn/plain")
local protocol = internal.load("protocol")
local tree = internal.load("nn/tree")

---@class gk.Sequential: gk.Module
---@field [integer] gk.Module|gk.Op
local Sequential = internal.load("nn/module"):extend("Sequential")

---@param ... gk.Module|gk.Op|(gk.Module|gk.Op)[] the stages, or one array of them
function Sequential:init(...)
  local stages = table.pack(...)
  if stages.n == 1 and type(stages[1]) == "table" and stages[1].forward == nil then
    stages = check.array(self.name, "the list of stages", stages[1])
  end
  for i = 1, stages.n or #stages do
    self[i] = protocol.reader(self.name, "stage " .. i, stages[i])
  end
end

---A built-in layer gets no more arguments than it takes, even inside a wrapper.
local function further_inputs(stage, given)
  while tree.wrapped(stage) do
    stage = tree.wrapped(stage)
  end
  local inputs = protocol.inputs[stage.forward]
  return inputs and inputs - 1 or given
end

---Whether a stage keeps no handle on its input or its result, once its ctx has been dropped.
local function is_built_in(stage)
  if tree.is_layer(stage) then
    return plain.is_built_in(stage)
  end
  return internal.is_binding(stage.forward)
end

---@param x any
---@param ... any also given to each layer, such as the groups of a GroupedLinear; not to ops
---@return any y
---@return table ctx
function Sequential:forward(x, ...)
  local ctx, further = { [0] = self }, table.pack(...)
  local drops, is_own = calls.mode() == "drop", false
  for i, stage in ipairs(self) do
    local input = x
    calls.set_stage(i)
    if protocol.is_layer(stage) then
      x, ctx[i] = stage:forward(x, table.unpack(further, 1, further_inputs(stage, further.n)))
    else
      x, ctx[i] = stage.forward(x)
    end
    -- In a plain call, what has passed between two built-in stages need not wait for the collector.
    local is_known = drops and is_built_in(stage) and not rawequal(x, input)
    if is_own and is_known then
      input:free()
    end
    is_own = is_known and gk.type(x) == "tensor"
  end
  return x, ctx
end

---@param ctx table
---@param dy any
---@return any dx
function Sequential:backward(ctx, dy)
  if type(ctx) ~= "table" or ctx[0] ~= self then
    check.fail(self.name, "ctx must come from this layer's forward, got %s", check.describe(ctx))
  end
  for i = #self, 1, -1 do
    calls.set_stage(i)
    dy = protocol.backward(self[i], ctx[i], dy)
  end
  return dy
end

return Sequential
