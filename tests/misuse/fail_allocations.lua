-- Makes each allocation of each function's valid calls fail in turn. tests/c/allocation_test.c runs
-- this script, and supplies call_failing and outstanding.
-- luacheck: read globals call_failing outstanding
local functions = require("misuse.functions")
local gk = require("gk")
local samples_of = require("misuse.samples")

local NONDETERMINISTIC = {
  ["gk.empty"] = true,
  ["gk.empty_like"] = true,
  ["gk.memory"] = true,
  ["gk.time"] = true,
  ["gk.profile"] = true,
  ["gk.progress"] = true,
  ["profile.__tostring"] = true,
  ["profile.save_trace"] = true,
}
local ALL = math.maxinteger

-- The allocator asks twice. If it still has nothing, a binding collects garbage and calls the core
-- again, so two refusals in a row often end in success.
local REFUSALS = { 2, ALL }

-- A whole model has hundreds of allocations, which are those of its layers and files over again.
local MODEL_STRIDE = 23

local folder = assert(io.popen("mktemp -d")):read("l")

local function is_of_a_model(name)
  return name:find("^%u") or name == "gk.models.load"
end

-- A backward pass that has failed has added some gradients, a block has filled its cache, and a
-- model has taken back its step. None can just be called again.
local function can_repeat(name)
  return not (name:find("backward") or name == "Block.decode" or name == "Decoder.decode_paged")
end

local function by_text(a, b)
  return tostring(a) < tostring(b)
end

-- Neither freed, nor a stand-in for an activation that was dropped.
local function is_usable(handle)
  return (pcall(function()
    return handle:shape()
  end))
end

-- Lists the numbers in a value, and in the tensors, layers and tables in it.
local function list_numbers(value, into, seen)
  local kind = gk.type(value) or type(value)
  if kind == "tensor" and is_usable(value) and value:is_quantized() then
    list_numbers({ value:parts() }, into, seen)
  elseif kind == "tensor" and is_usable(value) then
    local flat = value:to("f64"):reshape({ value:numel() }):totable()
    into[#into + 1] = string.pack(("d"):rep(#flat), table.unpack(flat))
  elseif (kind == "sparse" or kind == "layout") and is_usable(value) then
    list_numbers((value.blocks or value.export)(value), into, seen)
  elseif kind == "table" and (getmetatable(value) or {}).set_lr then -- an optimiser
    list_numbers(value:state(), into, seen)
  elseif getmetatable(value) == gk.nn.PagedCache then -- some of its tables go by address
    for _, pool in ipairs(value._pools) do
      list_numbers({ value._numbers, pool.table, pool.stores }, into, seen)
    end
  elseif kind == "table" and not seen[value] then
    seen[value] = true
    list_numbers(getmetatable(value) and rawget(value, "_order") and value:parameters(), into, seen)
    local keys = {}
    for key in pairs(value) do
      keys[#keys + 1] = key
    end
    table.sort(keys, by_text)
    for _, key in ipairs(keys) do
      list_numbers(value[key], into, seen)
    end
  elseif kind == "number" then
    into[#into + 1] = string.pack("d", value)
  end
  return into
end

local function digest(...)
  return table.concat(list_numbers({ ... }, {}, {}))
end

-- Returns whether the call got as far as the first refusal; then whether it succeeded, and the
-- digest of its arguments and results, or else its message and the digest of a second try.
local function run(entry, sample, first, refusals)
  gk.seed(1)
  local fn, arguments = entry.fn, table.pack(sample(folder))
  local generator = gk.rng_state()
  local function summarise(reached, ok, ...)
    if ok then
      return reached, true, digest(arguments, ...)
    end
    gk.set_rng_state(generator)
    local repeats = refusals == ALL and can_repeat(entry.name)
    local again = repeats and digest(arguments, fn(table.unpack(arguments, 1, arguments.n)))
    return reached, false, (...), again
  end
  return summarise(call_failing(first, refusals, fn, table.unpack(arguments, 1, arguments.n)))
end

local function fail_each(entry, sample)
  local _, is_valid, want = gk.scope(run, entry, sample, 1, 0)
  local function same(got)
    return got == want or NONDETERMINISTIC[entry.name]
  end
  local failures = 0
  for _, refusals in ipairs(is_valid and REFUSALS or {}) do
    for first = 1, math.huge, is_of_a_model(entry.name) and MODEL_STRIDE or 1 do
      local reached, ok, got, again = gk.scope(run, entry, sample, first, refusals)
      local place = ("%s, refused %d from allocation %d,"):format(entry.name, refusals, first)
      assert(not ok or same(got), place .. " gave other numbers")
      assert(ok or got:find("out of .*memory"), place .. " said: " .. got)
      assert(not again or same(again), place .. " gave other numbers when it was called again")
      if not reached then
        break
      end
      local may_succeed = refusals < ALL or entry.name == "gk.save" -- which tidies up if it can
      assert(not ok or may_succeed, place .. " raised no error")
      failures = failures + 1
    end
  end
  return failures
end

local function live_allocations()
  collectgarbage()
  collectgarbage() -- a gradient becomes garbage only once its parameter has been collected
  return outstanding()
end

-- The first calls of BLAS and of gk.dist allocate state that lasts, which would look like a leak.
gk.matmul(gk.ones({ 2, 2 }), gk.ones({ 2, 2 }))
gk.dist.rank()

-- Makes a tensor bf16 and not contiguous, so that an op allocates a converted copy of it.
-- Rotary frequencies cannot be bf16, and are converted from f32.
local function needing_a_copy(value, key)
  local kind = gk.type(value)
  if (kind == "tensor" or kind == "sparse") and value:dtype() == "f32" and key ~= "frequencies" then
    value = value:to("bf16")
  end
  local has_axes = kind == "tensor" and #value:shape() > 0 and not value:is_quantized()
  return has_axes and value:transpose(1, -1):clone():transpose(1, -1) or value
end

-- An op's plain call and its method allocate no more than its forward, so they are skipped.
-- So are a progress bar's methods, which are all Lua, and gk.tokenizer.load, which comes last.
local function is_skipped(name)
  local owner, key = name:match("^(.*)%.(.-)$")
  local module = ({ tensor = gk, sparse = gk.sparse, gk = gk, ["gk.sparse"] = gk.sparse })[owner]
  local op = module and module[key:gsub("^__", "")]
  return type(op) == "table" or owner == "progress" or name == "gk.tokenizer.load"
end

local failures, before = 0, live_allocations()
for _, entry in ipairs(functions) do
  if not is_skipped(entry.name) then
    for _, sample in ipairs(samples_of(entry.name)) do
      failures = failures + fail_each(entry, sample)
    end
    local is_pass = entry.name:find("%.forward$") or entry.name:find("%.backward_into$")
    for _, sample in ipairs(is_pass and samples_of(entry.name, needing_a_copy) or {}) do
      failures = failures + fail_each(entry, sample)
    end
    assert(live_allocations() == before, entry.name .. " leaks")
  end
end

-- What a tokenizer has loaded shows only in use.
local path = folder .. "/tokenizer.json"
gk.json.save(path, require("support.tokenizer").fallback_contents())
local function load_and_use()
  local tokenizer <close> = gk.tokenizer.load(path)
  local ids = tokenizer:encode("<s>a b b e\u{301}\u{323}é\n", { special = true })
  return ids, { tokenizer:decode(ids):byte(1, -1) }, tokenizer:template()
end
assert(fail_each({ name = "gk.tokenizer.load", fn = load_and_use }, function() end) > 0)
assert(live_allocations() == before, "gk.tokenizer.load leaks")

assert(os.execute(("rm -r '%s'"):format(folder)))
assert(failures > #functions, "allocations are not being refused")
