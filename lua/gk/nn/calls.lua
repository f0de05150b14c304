-- The stack of layers whose forward or backward is running. It has two uses: an error gains the
-- path of the layer that raised it, and a plain call tells the layers below it to drop their ctxs.
--
-- Each coroutine has its own stack, so a layer may yield.
local _, internal = ...
local tree = internal.load("nn/tree")

local calls = {}

local MOST_LINES = 8 -- of the script's own, in one message

---What becomes of the ctxs that are made in a frame. With nil they are kept. With "drop" each is
---replaced by a stand-in as it is returned. "inside" is within a built-in layer, whose whole ctx
---is replaced at its end. With "unsaved" nobody will see even that.
---@alias gk.CallMode "drop"|"inside"|"unsaved"|nil

---@class gk.CallStack
---@field depth integer
---@field layers (gk.Module|false)[] false for a frame that only sets the mode
---@field modes table<integer, gk.CallMode>
---@field stages table<integer, integer> in a Sequential, the stage that is running
---@field explained any the latest error to have gained a path
local Stack = {}

function Stack:__close()
  local depth = self.depth
  self.depth, self.layers[depth], self.modes[depth], self.stages[depth] = depth - 1, nil, nil, nil
end

local running = coroutine.running

---@type table<thread, gk.CallStack>
local stacks = setmetatable({}, {
  __mode = "k",
  __index = function(self, thread)
    self[thread] = setmetatable({ depth = 0, layers = {}, modes = {}, stages = {} }, Stack)
    return self[thread]
  end,
})

internal.load("cancelled").on(function()
  stacks[running()] = nil
end)

local function framed(stack, layer, mode, fn, ...)
  local depth = stack.depth + 1
  stack.depth, stack.layers[depth], stack.modes[depth] = depth, layer, mode
  local _ <close> = stack
  return fn(...)
end

-- ---- Errors ----

---The name that the outermost layer has for the innermost, or for the nearest one that it can name.
local function path_of(stack)
  local root = 1
  while stack.layers[root] == false do
    root = root + 1
  end
  local names = stack.layers[root] and select(2, tree.survey(stack.layers[root])).names or {}
  for depth = stack.depth, root, -1 do
    local name, stage = names[stack.layers[depth]], stack.stages[depth]
    if name then
      return stage and (name == "" and "" or name .. ".") .. stage or name
    end
  end
  return ""
end

---The script's lines between the error and the outermost layer, which the traceback will lack.
local function lines_of(stack, message)
  local lines, frames, level = {}, 0, 1
  while debug and frames < stack.depth and #lines < MOST_LINES do
    local frame = debug.getinfo(level, "Slf")
    if not frame then
      break
    elseif frame.func == framed then
      frames = frames + 1
    elseif frame.what ~= "C" and not frame.source:find("^@gk/") then
      local line = frame.short_src .. ":" .. frame.currentline
      lines[#lines + 1] = message:sub(1, #line + 1) ~= line .. ":" and line or nil
    end
    level = level + 1
  end
  return table.concat(lines, ", ")
end

local function with_place(stack, message)
  local path, notes = path_of(stack), {}
  notes[1] = path ~= "" and "in layer " .. path or nil
  -- A message with no position may be one that the script compares, so it needs a reason to change.
  local lines = (notes[1] or message:find("^[^\n]-:%d+: ")) and lines_of(stack, message) or ""
  notes[#notes + 1] = lines ~= "" and "called from " .. lines or nil
  if #notes == 0 then
    return message
  end
  return message .. " (" .. table.concat(notes, "; "):gsub("%c", "?") .. ")"
end

---A message handler, which runs while the failed frames are still on the stack.
local function explain(failure)
  local stack = stacks[running()]
  if type(failure) == "string" and failure ~= stack.explained then
    local succeeded, message = pcall(with_place, stack, failure)
    stack.explained = succeeded and message or failure
    return stack.explained
  end
  return failure
end

local function rethrow(succeeded, ...)
  if not succeeded then
    error((...), 0)
  end
  return ...
end

-- ---- Frames ----

-- Ctrl-C raises an error at any instruction, even one just before a `<close>` or inside its
-- metamethod. So whatever must not outlive a call is undone in two places.

local function after(undo, ...)
  undo()
  return ...
end

---Calls fn(...), and then `undo` once or twice, however fn ends.
---@param undo fun()
---@param fn function
---@return any ...
function calls.finally(undo, fn, ...)
  local _ <close> = setmetatable({}, { __close = undo })
  return after(undo, fn(...))
end

local function unwound(stack, depth, ...)
  while stack.depth > depth do
    Stack.__close(stack)
  end
  return ...
end

---Calls fn(...) in a new frame, as pcall would.
---@param layer gk.Module|false
---@param mode gk.CallMode
---@param fn function
---@return boolean succeeded
---@return any ...
function calls.try(layer, mode, fn, ...)
  local stack = stacks[running()]
  stack.explained = nil
  return unwound(stack, stack.depth, xpcall(framed, explain, stack, layer, mode, fn, ...))
end

---Calls fn(...) in a new frame. Only the outermost catches errors, to raise them again with a path.
---@param layer gk.Module|false
---@param mode gk.CallMode
---@param fn function
---@return any ...
function calls.run(layer, mode, fn, ...)
  local stack = stacks[running()]
  if stack.depth == 0 then
    return rethrow(calls.try(layer, mode, fn, ...))
  end
  return framed(stack, layer, mode, fn, ...)
end

---@return gk.CallMode mode of the innermost frame
---@return (gk.Module|false)? layer its layer
function calls.mode()
  local stack = stacks[running()]
  return stack.modes[stack.depth], stack.layers[stack.depth]
end

---Notes which stage of the innermost layer is running, since an op has no frame of its own.
---@param index integer?
function calls.set_stage(index)
  local stack = stacks[running()]
  stack.stages[stack.depth] = index
end

return calls
