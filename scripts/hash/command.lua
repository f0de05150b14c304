-- What the command lines of learn_hash.lua and search_hash.lua have in common.
local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local console = dofile(here .. "/../lib/console.lua")
local flags = dofile(here .. "/../lib/flags.lua")
local source = dofile(here .. "/source.lua")

local command = {}

local COMPARED_BYTES = 1 << 20

---@class hash.Command
---@field name string
---@field usage string
---@field flags table<string, flags.Flag>[]
---@field defaults table<string, any>
---@field run fun(settings: any) takes the flags, with the plain words as `files`

---@param ... string in lower case
---@return flags.Flag
function command.path_flag(...)
  local endings = { ... }
  return {
    read = function(word)
      for _, ending in ipairs(endings) do
        if word:sub(-#ending):lower() == ending then
          return word
        end
      end
    end,
    expected = "a path that ends in " .. table.concat(endings, " or "),
  }
end

---An input is known by its contents, since a file has many names.
---@param flag string
---@param path string
---@param inputs string[]
function command.protect_inputs(flag, path, inputs)
  local old <close> = io.open(path, "rb")
  local start = old and old:read(COMPARED_BYTES)
  for _, name in ipairs(start and inputs or {}) do
    local input <close> = io.open(name, "rb")
    if input and input:read(COMPARED_BYTES) == start then
      console.fail("%s %s would overwrite the input %s, or a copy of it", flag, path, name)
    end
  end
end

---@param script hash.Command
local function obey(script)
  local known, settings = {}, script.defaults
  for _, some in ipairs(script.flags) do
    for name, flag in pairs(some) do
      known[name] = flag
    end
  end
  settings.files = flags.read(arg, known, settings)
  if not settings.files then
    return print(script.usage)
  end
  settings.header = settings.header and settings.header == "true"
  script.run(settings)
end

---Runs a script on the program's arguments. An error ends it with one line.
---@param script hash.Command
function command.main(script)
  io.stdout:setvbuf("line")
  local finished, problem = pcall(obey, script)
  if not finished then
    io.stderr:write(script.name, ": ", source.shown(console.cause(problem)), "\n")
    os.exit(1, true)
  end
end

return command
