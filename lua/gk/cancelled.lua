-- What gk forgets after a host has cancelled a script. No `__close` method has run, nor any code
-- after a `pcall`, so a module that notes which calls are under way would go on believing in them.
local cancelled = {}

local undos = {}

---@param undo fun() is called on the main thread, with no script running
function cancelled.on(undo)
  undos[#undos + 1] = undo
end

function cancelled.recover()
  for _, undo in ipairs(undos) do
    undo()
  end
end

return cancelled
