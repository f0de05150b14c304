-- gk.op: an op of the user's own, which follows the same protocol as the built-in ones.
local _, internal = ...
local check = internal.load("check")
local plain = internal.load("nn/plain")
local protocol = internal.load("protocol")

---@class gk.Op
---@field forward fun(...): any, any gives the result and a ctx
---@field backward fun(ctx: any, dy: any): ... gives the gradients
---@overload fun(...): any

local FIELDS = {
  forward = { check.func },
  backward = { check.func },
  name = { check.string, "unnamed" },
}

local Op = {}

function Op:__call(...)
  return (self.forward(...))
end

function Op:__tostring()
  return "op: " .. self.name
end

---@param definition {forward: function, backward: function, name: string?}
---@return gk.Op
return function(definition, ...)
  check.arity("op", definition, ...)
  local op = check.options("op", check.table("op", "the definition", definition), FIELDS)
  local forward = check.func("op", "forward", op.forward)
  local backward = check.func("op", "backward", op.backward)
  function op.forward(...)
    return internal.note_forward(plain.op_forward(forward, ...))
  end
  protocol.bodies[op.forward] = forward
  function op.backward(...)
    plain.check_backward((...))
    return backward(...)
  end
  return setmetatable(op, Op)
end
