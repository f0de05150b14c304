-- Makes one spoilt call, and judges how it ends.
local gk = require("gk")

-- What Lua says when code has used a value that it did not check.
local UNCLEAR = {
  "attempt to ",
  "bad argument",
  "stack overflow",
  "too many results",
  "no integer representation",
  "not enough memory",
  "block too big",
  "'for' ",
  "invalid value",
  "index is nil",
}

-- A string that stands for a path stays inside the folder.
local function confine(arguments, is_path, folder)
  for position in pairs(is_path) do
    local value = arguments[position]
    if type(value) == "string" and value:sub(1, #folder) ~= folder then
      arguments[position] = folder .. "/" .. value
    end
  end
end

-- What a call accepts must also print, and go backward.
local function use(entry, arguments, y, ctx)
  tostring(y)
  local owner = entry.name:match("^(gk%..*)%.forward$")
  if owner and owner:find("^gk%.nn") then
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

-- Returns "accepted", "refused", "unclear" and the message, or "skipped" if the spoilt arguments
-- cannot even be made. Only Lua and gk call a metamethod or a layer's hook, and with the right
-- self, so those may say anything.
return function(entry, sample, ways, folder)
  local arguments, is_path = table.pack(sample(folder)), {}
  for position, value in ipairs(arguments) do
    is_path[position] = type(value) == "string" and value:sub(1, #folder) == folder or nil
  end
  for _, way in ipairs(ways) do
    if not pcall(way.apply, arguments) then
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
  for _, text in ipairs(is_hook and {} or UNCLEAR) do
    if type(message) ~= "string" or message:find(text, 1, true) then
      return "unclear", tostring(message)
    end
  end
  return "refused"
end
