-- Prints the public names of one part of the gk that runs it: libgk, libgk_lua or lua. Run it from
-- the project's root. refresh.lua writes its output to the lists in this folder.
local gk = require("gk")

local part = ...
local names = {}

local function output_of(command)
  local pipe = assert(io.popen(command))
  local text = pipe:read("a")
  assert(pipe:close(), command .. " failed")
  return text
end

-- Some linkers and the sanitizers add symbols of their own.
local TOOLCHAIN = { _init = true, _fini = true, _edata = true, _end = true }

local function add_symbols(library)
  local path
  for line in io.lines("/proc/self/maps") do
    path = path or line:match(" (/.*/" .. library .. "%.so[%d.]*)$")
  end
  local quoted = "'" .. assert(path, library .. " is not loaded"):gsub("'", [['\'']]) .. "'"
  for symbol in output_of("nm -D --defined-only " .. quoted):gmatch("(%S+)\n") do
    names[#names + 1] = not (TOOLCHAIN[symbol] or symbol:find("^__")) and symbol or nil
  end
end

-- Operators count as names. How an object is looked up or collected, or a class is made, does not.
local function is_plumbing(fields, key)
  local is_class = rawget(fields, "__index") == fields or rawget(fields, "__pairs") ~= nil
  return key == "__index" or key == "__name" or key == "__gc" or is_class and key:find("^__")
end

-- An op takes one line, with its functions in brackets.
local function add_fields(prefix, fields)
  for key, value in pairs(fields) do
    if type(value) == "table" and tostring(value):find("^op: ") then
      local functions = {}
      for name in pairs(value) do
        functions[#functions + 1] = name
      end
      table.sort(functions)
      names[#names + 1] = ("%s%s (%s)"):format(prefix, key, table.concat(functions, ", "))
    elseif not is_plumbing(fields, key) then
      names[#names + 1] = prefix .. key
      if type(value) == "table" then
        add_fields(prefix .. key .. ".", value)
      end
    end
  end
end

-- C code answers for the fields of some objects, so try every word that it has in quotes.
local function add_object(name, object, sources)
  local fields = {}
  for word in sources:gmatch('"([%a_][%w_]*)"') do
    fields[word] = object[word] ~= nil or nil
  end
  local metatable = debug.getmetatable(object)
  local methods = type(metatable.__index) == "table" and metatable.__index or {}
  for _, more in ipairs({ metatable, methods }) do
    for key in pairs(more) do
      fields[key] = type(key) == "string" or nil
    end
  end
  add_fields(name .. ":", fields)
end

local function add_lua_names()
  gk.set_device("cpu")
  add_fields("gk.", gk)
  local x, layout = gk.ones({ 2, 2 }), gk.layout.full({ rows = 2, block = 2 })
  local sources = output_of("find lua/bind core/ops -name '*.c' -exec cat {} +")
  local tiny = dofile("tests/support/tokenizer.lua")
  local tokenizer = tiny.load(tiny.contents())
  for name, object in pairs({
    Tokenizer = tokenizer,
    TextStream = tokenizer:stream(),
    Tensor = x,
    Layout = layout,
    Sparse = gk.sparse.from_dense(x, layout),
    Groups = gk.groups({ 0 }, 1),
    Ctx = select(2, gk.exp.forward(x)),
  }) do
    add_object(name, object, sources)
  end
  add_fields("Plot:", getmetatable(gk.plot({})))
  add_fields("Profile:", getmetatable((gk.profile(os.time))))
  add_fields("Progress:", getmetatable((gk.progress(0))))
  add_fields("Optimizer:", getmetatable(gk.optim.SGD(gk.nn.Linear(2, 2):parameters())))
end

if part == "lua" then
  add_lua_names()
elseif part == "libgk" or part == "libgk_lua" then
  add_symbols(part)
else
  error(("the argument must be libgk, libgk_lua or lua, got %s"):format(part), 0)
end
table.sort(names)
print(table.concat(names, "\n"))
