-- Top-level locals that outlive their entry. They stay real variables: later entries get them as
-- upvalues, so closures share them, and declaring a name again makes a new one.
local cli = ...
local CHUNK_NAME = cli.load("entries").CHUNK_NAME

local locals = {}

---@type table<string, function> for each name, a function whose one upvalue is the variable
local cells = {}

---@param value any
---@return function
local function new_cell(value)
  return function()
    return value
  end
end

---@param readers table<string, function> each reads its name at the top level of an entry
local function keep(readers)
  for name, reader in pairs(readers) do
    local upvalue = debug.getupvalue(reader, 1)
    if upvalue == name then
      cells[name] = reader
    elseif not upvalue then -- a constant, which the compiler has folded
      cells[name] = new_cell(reader())
    end
  end
end

---Every word of the code that could be a lasting local. `_` is left to hold the last result.
---@param code string
---@return string[]
local function names_in(code)
  local seen, names = { _ = true, _ENV = true }, {}
  for word in code:gmatch("[%a_][%w_]*") do
    if not seen[word] and load("local " .. word) then
      names[#names + 1] = word
    end
    seen[word] = true
  end
  return names
end

-- The statements after which an entry may never reach its end.
local EXITS = { ["while"] = true, ["for"] = true, ["repeat"] = true, ["return"] = true }

---Puts a statement before each of those at the top level, which is where the code so far is whole.
---@param code string
---@param statement string
---@return string
local function before_exits(code, statement)
  return (
    code:gsub("()([%w_]+)", function(position, word)
      return EXITS[word] and load(code:sub(1, position - 1)) and statement .. word
    end)
  )
end

---Compiles valid code so that it sees the locals so far, and adds its own.
---@param code string
---@return function
function locals.compile(code)
  local known, readers = { "" }, {}
  for i, name in ipairs(names_in(code)) do
    known[#known + 1] = cells[name] and name or nil
    readers[i] = ("%s = function() return %s end"):format(name, name)
  end
  -- The head shares the code's first line, which keeps the line numbers. Its <close> variable rules
  -- out a tail call, after which an error could not name the entry's line.
  local form = "local __keep%s = ... return function(...) local __frame <close> = nil; "
  local head = form:format(table.concat(known, ", "))
  local tail = (";__keep({ %s });"):format(table.concat(readers, ", "))
  code = before_exits(code, tail)
  local outer = load(head .. code .. "\n" .. tail .. " end", CHUNK_NAME, "t")
    or assert(load(head .. code .. "\nend", CHUNK_NAME, "t")) -- nothing may follow a return
  local entry = outer(keep)
  for i = 1, debug.getinfo(entry, "u").nups do
    local cell = cells[debug.getupvalue(entry, i)]
    if cell then
      debug.upvaluejoin(entry, i, cell, 1)
    end
  end
  return entry
end

---The values of the globals and of the locals that hide them.
---@return table<any, any>
function locals.visible()
  local values = {}
  for name, value in next, _G do
    values[name] = value
  end
  for name, cell in pairs(cells) do
    values[name] = cell()
  end
  return values
end

return locals
