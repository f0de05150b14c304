-- The sandbox of a ready-made interpreter: each function takes one kind of access away from its
-- scripts. A function that is denied stays in its table and says why it fails.
local gk, internal = ...

local sandbox = {}

-- Positions in package.searchers: after the preloaded modules come Lua files, then C libraries.
local LUA_SEARCHER, C_SEARCHER = 2, 3

---@param access string
---@param library table<string, any>
---@param prefix string how messages name the library
---@param names string separated by spaces
local function refuse(access, library, prefix, names)
  for name in names:gmatch("%S+") do
    library[name] = function()
      error(("%s%s: the host has left out %s"):format(prefix, name, access), 2)
    end
  end
end

---@param first integer
local function drop_searchers(first)
  for position = #package.searchers, first, -1 do
    package.searchers[position] = nil
  end
end

function sandbox.deny_files()
  local access = "file access"
  refuse(access, _G, "", "dofile loadfile")
  refuse(access, io, "io.", "close flush input lines open output read tmpfile write")
  refuse(access, os, "os.", "remove rename tmpname")
  refuse(access, package, "package.", "loadlib searchpath")
  refuse(access, gk, "gk.", "inspect load save")
  refuse(access, gk.csv, "gk.csv.", "load save")
  refuse(access, gk.json, "gk.json.", "lines load save")
  refuse(access, gk.png, "gk.png.", "save")
  refuse(access, gk.tokenizer, "gk.tokenizer.", "load")
  refuse(access, internal, "", "copy_file make_folder open_reader save_checkpoint save_json")
  refuse(access, internal, "profile.", "save_trace")
  for _, stream in ipairs({ "stdin", "stdout", "stderr" }) do
    rawset(io, stream, nil)
  end
  drop_searchers(LUA_SEARCHER)
end

function sandbox.deny_process()
  local access = "process access"
  refuse(access, os, "os.", "execute exit getenv setlocale")
  refuse(access, io, "io.", "popen")
  refuse(access, package, "package.", "loadlib")
  internal.deny_ranks()
  drop_searchers(C_SEARCHER)
end

function sandbox.deny_debug()
  _G.debug = nil
  package.loaded.debug = nil
end

function sandbox.deny_bytecode()
  local load, loadfile, searchpath = load, loadfile, package.searchpath
  -- An absent environment differs from a nil one, so it passes as `...`.
  _G.load = function(chunk, name, _, ...)
    return load(chunk, name, "t", ...)
  end
  _G.loadfile = function(path, _, ...)
    return loadfile(path, "t", ...)
  end
  _G.dofile = function(path)
    return assert(loadfile(path, "t"))()
  end
  package.searchers[LUA_SEARCHER] = function(name)
    local path, tried = searchpath(name, package.path)
    return path and assert(loadfile(path, "t")) or tried, path
  end
end

return sandbox
