-- What the user may have meant by a name that has no value: a name spelt nearly the same, the same
-- name in another part of gk, or gk's word for one of PyTorch's.
local cli = ...
local gk = require("gk")
local names = cli.load("names")

local suggest = {}

local MOST_SUGGESTED = 3
local LONGEST_NAME = 64

-- Each is tried only where gk has no such name.
local FROM_PYTORCH = {
  Adam = "gk.optim.AdamW",
  T = ":t()",
  amax = "gk.max",
  amin = "gk.min",
  argsort = "gk.sort",
  bfloat16 = '"bf16"',
  bmm = "gk.matmul",
  checkpoint = "gk.nn.Recompute",
  chunk = "gk.split",
  clip = "gk.clamp",
  concat = "gk.cat",
  concatenate = "gk.cat",
  cpu = ':to("cpu")',
  cuda = ':to("cuda")',
  dim = "#x:shape()",
  flatten = ":reshape({ -1 })",
  float = ':to("f32")',
  float16 = '"f16"',
  float32 = '"f32"',
  from_numpy = "gk.tensor",
  half = ':to("f16")',
  int32 = '"i32"',
  int64 = '"i64"',
  load_state_dict = ":load_state",
  long = ':to("i64")',
  manual_seed = "gk.seed",
  masked_fill = "gk.where",
  mm = "gk.matmul",
  named_parameters = ":parameters",
  ndim = "#x:shape()",
  np = "gk",
  numpy = ":totable",
  profiler = "gk.profile",
  register_buffer = ":add_buffer",
  scaled_dot_product_attention = "gk.attention",
  state_dict = ":state",
  synchronize = "gk.sync",
  tolist = ":totable",
  torch = "gk",
  tqdm = "gk.progress",
  view = ":reshape",
  zero_ = ":fill_(0)",
  False = "false",
  None = "nil",
  True = "true",
}

local NO_TAPE = "gk has no automatic differentiation: call an op's or a layer's forward, and pass "
  .. "its ctx to backward."
local ABOUT_AUTOGRAD = { autograd = true, detach = true, no_grad = true, requires_grad_ = true }

local MODULES = { "gk", "gk.nn", "gk.optim", "gk.layout", "gk.sparse", "gk.dist" }

-- ---- Spelling ----

---The fewest insertions, deletions, changes and swaps of neighbours that turn a into b: the optimal
---string alignment distance.
---@param a string
---@param b string
---@return integer
local function distance(a, b)
  local rows = {}
  for i = 0, #a do
    local row, above = { [0] = i }, rows[i - 1]
    for j = 1, #b do
      local change = a:byte(i) == b:byte(j) and 0 or 1
      row[j] = i == 0 and j or math.min(above[j] + 1, row[j - 1] + 1, above[j - 1] + change)
      if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
        row[j] = math.min(row[j], rows[i - 2][j - 2] + 1)
      end
    end
    rows[i] = row
  end
  return rows[#a][#b]
end

local function folded(name)
  return (name:lower():gsub("_", ""))
end

---Ranks a candidate, the lower the better. Case and underscores are the cheapest mistakes.
---@return number? cost nil if it is too far: a name may have one slip, and two from 6 letters on
local function cost_of(name, candidate)
  local a, b = folded(name), folded(candidate)
  local allowed = #a >= 6 and 2 or #a >= 3 and 1 or 0
  local slips = math.abs(#a - #b) <= allowed and distance(a, b) or math.huge
  return slips <= allowed and slips + distance(name, candidate) / 100 or nil
end

---A place in which to look: how its names are written, and the names.
---@alias gk.cli.Place { prefix: string, names: string[] }

---The best candidates, all equally good. Of two places that have a name, the earlier counts.
---@param name string
---@param places gk.cli.Place[]
---@param most_cost number
---@return string[]?
local function nearest(name, places, most_cost)
  local best, seen = {}, {}
  for _, place in ipairs(places) do
    for _, candidate in ipairs(place.names) do
      local cost = not seen[candidate] and cost_of(name, candidate)
      seen[candidate] = true
      if cost and cost <= most_cost then
        best, most_cost = cost < most_cost and {} or best, cost
        best[#best + 1] = #best < MOST_SUGGESTED and place.prefix .. candidate or nil
      end
    end
  end
  return best[1] and best
end

-- ---- Where to look ----

---@return gk.cli.Place[]
local function modules()
  local places = {}
  for i, path in ipairs(MODULES) do
    local module = path == "gk" and gk or names.field(gk, path:sub(#"gk." + 1))
    places[i] = { prefix = path .. ".", names = names.of(module, "", false) }
  end
  return places
end

-- For a method of a value that cannot be reached from here, such as the result of a call.
local function usual_methods()
  local places, topics = {}, cli.load("annotations")
  for i, class in ipairs({ "Tensor", "Sparse", "Layout", "Module", "Optimizer" }) do
    places[i] = { prefix = ":", names = {} }
    for k, member in ipairs(topics["gk." .. class].members) do
      places[i].names[k] = member.key
    end
  end
  return places
end

local function is_gks(holder)
  for _, path in ipairs(MODULES) do
    if rawequal(holder, gk) or rawequal(holder, rawget(gk, path:sub(#"gk." + 1)) or gk) then
      return true
    end
  end
  return gk.type(holder) ~= nil or names.field(holder, "load_state") ~= nil
end

---@param head string? the path before the name, as "gk.nn." or "x:"; "" for a variable
---@param name string
---@param is_method boolean
---@return string? advice
local function advice_for(head, name, is_method)
  local holder = head and names.follow(head)
  if #name > LONGEST_NAME or holder ~= nil and names.field(holder, name) ~= nil then
    return nil
  end
  local own = holder ~= nil and { { prefix = head, names = names.of(holder, "", is_method) } }
    or is_method and usual_methods()
    or {}
  local elsewhere = (holder == nil or head == "" or is_gks(holder)) and modules()
  if elsewhere and (ABOUT_AUTOGRAD[name] or name == "backward" and gk.type(holder)) then
    return NO_TAPE
  elseif holder == nil and nearest(name, own, 0) then
    return nil -- some other kind of value has this method, which is all that is known
  end
  local translation = elsewhere and FROM_PYTORCH[name]
  local owner = translation and translation:find("^:") and head and head:sub(1, -2) or ""
  local found = not (translation and head ~= "") and nearest(name, own, 0.99)
    or translation and { owner .. translation }
    or elsewhere and nearest(name, elsewhere, 0)
    or nearest(name, own, math.huge)
    or elsewhere and head ~= "" and nearest(name, elsewhere, 1.99)
  return found and ("Did you mean %s?"):format(table.concat(found, " or ")) or nil
end

---Advice for a path that has come to nil, such as `gk.matmull`.
---@param path string
---@return string?
function suggest.for_path(path)
  local head, name = names.last_path(path)
  return head and head .. name == path and advice_for(head, name, false) or nil
end

---Advice for the error of an entry, if that is Lua's complaint of a name with no value.
---@param message string
---@param entry string
---@return string?
function suggest.for_error(message, entry)
  local line = message:match("[^\n]*")
  local uncalled = line:match("attempt to .* function value %(field '([%a_][%w_]*)'%)$")
  if uncalled and cli.load("annotations")["gk.Tensor." .. uncalled] then -- as in x.shape[1]
    return ("Did you mean :%s()?"):format(uncalled)
  end
  local kind, name = line:match("attempt to .* nil value %((%a+) '([%a_][%w_]*)'%)$")
  if kind == "global" then
    return advice_for("", name, false)
  elseif kind ~= "field" and kind ~= "method" then
    return nil
  end
  -- Lua does not say whose field it was, so the entry is searched for a path that ends in it.
  for ending in entry:gmatch((kind == "method" and ":" or "%.") .. name .. "%f[^%w_]()") do
    local head = names.last_path(entry:sub(1, ending - 1))
    local holder = head and head ~= "" and names.follow(head) or nil
    if holder ~= nil and names.field(holder, name) == nil then
      return advice_for(head, name, kind == "method")
    end
  end
  return advice_for(nil, name, kind == "method")
end

return suggest
