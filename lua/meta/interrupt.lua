---@meta gk.interrupt

---For scripts of the gk program that stop at a moment of their own choosing.
local interrupt = {}

---Makes the next Ctrl-C only a request, which also ends a read that waits. The one after it acts
---as usual. A request that was pending is forgotten.
function interrupt.defer() end

---Whether Ctrl-C was pressed since `defer`.
---@return boolean
function interrupt.is_pending() end

return interrupt
