-- Applies mutations to a valid call, makes the call, and classifies the outcome.
local gk = require("gk")
local is_unclear = require("misuse.is_unclear")

-- Keeps mutated paths inside the scratch folder.
local function confine(arguments, is_path, folder)
  for position in pairs(is_path) do
    local value = arguments[position]
    if type(value) == "string" and value:sub(1, #folder) ~= folder then
      arguments[position] = folder .. "/" .. value
    end
  end
end

-- If a call is accepted, its result must print and its backward pass must run.
local function use(entry, arguments, y, ctx)
  tostring(y)
  local owner = entry.name:match("^(.*)%.forward$")
  if owner and (owner:find("^gk%.nn") or owner:find("^%u")) then
    arguments[1]:backward(ctx, y)
  elseif owner then
    local op = gk.sparse[owner:match("^gk%.sparse%.(.*)")] or gk[owner:sub(4)]
    op.backward(ctx, y)
  end
end

local function call(entry, arguments)
  use(entry, arguments, entry.fn(table.unpack(arguments, 1, arguments.n)))
  gk.sync()
end

-- Returns "accepted", "refused", "unclear" and the message, or "skipped" if a mutation cannot be
-- applied. Metamethods and a layer's init and settings are called only by Lua and gk, always with a
-- valid self, so their messages are not checked.
return function(entry, sample, mutations, folder)
  local arguments, is_path = table.pack(sample(folder)), {}
  for position, value in ipairs(arguments) do
    is_path[position] = type(value) == "string" and value:sub(1, #folder) == folder or nil
  end
  for _, mutation in ipairs(mutations) do
    if not pcall(mutation.apply, arguments) then
      return "skipped"
    end
  end
  confine(arguments, is_path, folder)
  local ok, message = pcall(call, entry, arguments)
  if ok then
    return "accepted"
  end
  pcall(gk.sync)
  local key = entry.name:match("[^.]*$")
  local is_hook = key:find("^__") or key == "init" or key == "settings"
  if not is_hook and is_unclear(message) then
    return "unclear", tostring(message)
  end
  return "refused"
end
