-- Each row of docs/limits.md: refused just past the limit and, where that is cheap, accepted at it.
local gk = require("gk")
local models = require("support.models")
local scratch = require("support.scratch")
local support = require("support")
local tokenizer = require("support.tokenizer")
local refuses = support.refuses

local MOST_I32 = 2147483647
local MOST_ROWS = MOST_I32 - 1024
local MIB = 1024 * 1024

-- A tensor of any shape that takes no memory.
local function vast(shape, dtype)
  return gk.zeros({}, { dtype = dtype }):expand(shape)
end

local function copies(value, count)
  local list = {}
  for i = 1, count do
    list[i] = value
  end
  return list
end

local function nest(value, levels)
  for _ = 1, levels do
    value = { value }
  end
  return value
end

local function full(options)
  options.block = options.block or 1
  return gk.layout.full(options)
end

local function attend(batch, heads, length, size)
  local q = gk.zeros({ batch, heads, length, size })
  return gk.attention(q, q, q, full({ rows = length, block = 16 }))
end

-- try(most) must pass, and try(most + 1) fail with this text.
local function edge(most, text, try)
  try(most)
  refuses(text, try, most + 1)
end

local LIMITS = {}

-- ---- Tensors and Lua values ----

LIMITS["axes of a tensor"] = function()
  edge(8, "shape has 9 axes; the most is 8", function(axes)
    return gk.zeros(copies(1, axes))
  end)
  refuses("at most 8 axes", gk.embedding, gk.zeros({ 1, 1 }), vast(copies(1, 8), "i64"))
end

LIMITS["elements of a tensor or a view"] = function()
  for _, shape in ipairs({ { 1 }, { 1, 0 } }) do
    edge(math.tointeger(2 ^ 56), "the most is 2^56 elements", function(count)
      shape[1] = count
      return vast(shape)
    end)
  end
end

LIMITS["a quantised tensor"] = function()
  for axis = 1, 2 do
    edge(math.tointeger(2 ^ 30), "w must have at most 2^30 rows and columns", function(size)
      return gk.quantize(vast(axis == 1 and { size, 0 } or { 0, size }), "fp8")
    end)
  end
  edge(7, "w must have at most 7 axes for mxfp4", function(axes)
    local shape = copies(1, axes)
    shape[axes] = 32
    return gk.quantize(vast(shape), "mxfp4")
  end)
end

LIMITS["nesting of the arrays that make a tensor"] = function()
  edge(8, "nested too deeply: a tensor has at most 8 axes", function(levels)
    return gk.tensor(nest(1, levels))
  end)
end

LIMITS["parts of one `split`"] = function()
  refuses("that is 1048577 parts; the most is 1048576", gk.split, vast({ 2 ^ 20 + 1 }), 1)
end

LIMITS["elements in Lua arrays"] = function()
  local t = vast({ 2 ^ 28 + 1 })
  refuses("the most is 268435456 elements", t.totable, t)
  refuses("the most is 268435456 elements", gk.tensor, copies(copies(0, 2 ^ 14), 2 ^ 14 + 1))
end

LIMITS["Lua arrays"] = function()
  local t = vast({ 2 ^ 26, 0 })
  refuses("in 67108864 arrays", t.totable, t)
  refuses("in 67108864 arrays", gk.tensor, copies(copies({}, 2 ^ 13), 2 ^ 13))
end

LIMITS["tables in an argument of `gk.gradcheck`"] = function()
  local text = "argument 2 must have at most 10000 tables, 16 deep"
  local exp = gk.op({
    forward = function(x)
      return gk.exp.forward(x)
    end,
    backward = gk.exp.backward,
  })
  edge(16, text, function(levels)
    return gk.gradcheck(exp, gk.ones({}), nest(1, levels))
  end)
  edge(10000, text, function(count)
    return gk.gradcheck(exp, gk.ones({}), copies({}, count - 1))
  end)
end

LIMITS["dotted path to a table or layer inside a layer"] = function()
  edge(1000, "at most 1000 bytes", function(bytes)
    local outer = gk.nn.Module()
    outer[("a"):rep(bytes)] = gk.nn.Linear(1, 1)
    return outer:parameters()
  end)
end

LIMITS["`samples` or `warmup` of `gk.time`"] = function()
  for _, name in ipairs({ "samples", "warmup" }) do
    refuses("it has begun", gk.time, function()
      error("it has begun")
    end, { [name] = 1000000 })
    refuses(name .. " must be at most 1000000", gk.time, os.clock, { [name] = 1000001 })
  end
end

LIMITS["GPUs"] = function()
  refuses('N below 16), got "cuda:16"', gk.set_device, "cuda:16")
end

-- ---- Ops ----

LIMITS["groups or experts"] = function()
  refuses("at most 2147483647 groups", gk.groups, { 0 }, MOST_I32 + 1)
  edge(MOST_I32, "at most 2147483647 experts", function(experts)
    return gk.route(gk.zeros({ 0, experts }), { top_k = 1 })
  end)
end

LIMITS["rows that are grouped"] = function()
  local ids, text = vast({ MOST_I32 + 1 }, "i32"), "at most 2147483647 rows can be grouped"
  refuses(text, gk.groups, ids, 1)
end

LIMITS["rows or columns in a grouped GEMM"] = function()
  edge(MOST_ROWS, "the most rows or columns are 2147482623", function(rows)
    return gk.gmm(gk.zeros({ rows, 0 }), gk.zeros({ 1, 0, 0 }), { rows })
  end)
  local wide = vast({ 1, MOST_ROWS + 1 })
  refuses("the most rows or columns are 2147482623", gk.group_gemm, { { wide, wide } })
  local moe = gk.nn.MoE(1, 1, 2)
  refuses("more than 2147482623 rows", moe, vast({ (MOST_ROWS + 1) / 2, 1 }))
end

LIMITS["problems of `group_gemm`"] = function()
  local one = gk.ones({ 1, 1 })
  edge(65536, "65537 entries; the most is 65536", function(count)
    local y = gk.group_gemm(copies({ one, one }, count), { concat = true })
    assert.equal(count, y:sum():item())
  end)
end

LIMITS["head size of attention"] = function()
  edge(256, "the head size of q is 257, but the most is 256", function(size)
    return attend(1, 1, 2, size)
  end)
  edge(256, "head_size must be at most 256, got 257", function(size)
    return gk.nn.Attention(size, 1, { rotary = false })
  end)
  edge(256, "value_size must be at most 256, got 257", function(size)
    return gk.nn.Attention(2, 1, { value_size = size })
  end)
end

LIMITS["batch times heads of attention"] = function()
  edge(MOST_I32, "may not exceed 2147483647", function(heads)
    return attend(1, heads, 0, 8)
  end)
end

LIMITS["queries, keys and columns of a relative bias, added up"] = function()
  local q, table = gk.ones({ 0, 1, 1 << 29, 8 }), gk.ones({ 1, 1 })
  edge(MOST_I32 - 512, "which is too long for", function(sum)
    return gk.attention(q, q, q, nil, { relative_bias = table:expand({ 1, sum - (1 << 30) }) })
  end)
end

LIMITS["queries of `merge_attention`"] = function()
  local lse = gk.zeros({ 1 }):expand({ MOST_I32 + 1 })
  local y = lse:unsqueeze(2)
  support.refuses("at most 2147483647 queries", gk.merge_attention, { y }, { lse })
end

local function attend_paged(q, pool, options)
  local pages = vast({ q:size(1), 1 }, "i32")
  return gk.paged_attention(q, pool, pool, pages, vast({ q:size(1) }, "i32"), options)
end

LIMITS["positions of a sequence in `paged_attention`"] = function()
  local one, most = vast({ 1, 1, 1, 1 }), 1073741823
  edge(most, "at most 1073741823 positions", function(page)
    return attend_paged(one, vast({ 1, 1, page, 1 }))
  end)
  refuses("at most 1073741823 queries", attend_paged, vast({ 1, 1, most + 1, 1 }), one)
  local wide = gk.layout.causal({ rows = 1, cols = most + 1, block = 128 })
  refuses("at most 1073741823 positions", attend_paged, one, one, { layout = wide })
  local blocks = vast({ 1, 1, 1, 2 ^ 24 }, "i32")
  refuses("at most 1073741823 keys", attend_paged, one, one, { blocks = blocks })
end

LIMITS["pages, or rows of `q`, in `paged_attention`"] = function()
  local one = vast({ 1, 1, 1, 1 })
  edge(MOST_I32, "the most pages are 2147483647", function(pages)
    return attend_paged(one, vast({ pages, 1, 1, 1 }))
  end)
  refuses("2147483647 rows in all", attend_paged, vast({ 2 ^ 16, 2 ^ 14, 2, 1 }), one)
end

LIMITS["`offset` of rotary positions"] = function()
  for _, sign in ipairs({ 1, -1 }) do
    edge(2 ^ 32, "offset must be from -2^32 to 2^32", function(offset)
      return gk.rotary(gk.ones({ 1, 2 }), { offset = sign * offset })
    end)
  end
end

LIMITS["head size of `rotary_frequencies`"] = function()
  edge(65536, "head_size must be at most 65536, got 65537", gk.rotary_frequencies)
end

LIMITS["vocabulary of `sample`"] = function()
  edge(1 << 24, "logits must have a last axis of 1 to 16777216 tokens", function(length)
    local logits = gk.full({ length }, -math.huge, { dtype = "bf16" })
    logits[{ length }] = 0
    assert.equal(length - 1, gk.sample(logits, { top_p = 0.5 }):item())
  end)
end

LIMITS["bits of a code"] = function()
  edge(64, "1 to 64, got 65", function(bits)
    return gk.unpack_codes({ 1 }, bits)
  end)
  edge(64, "1 to 64 bits", function(bits)
    return gk.pack_codes(gk.zeros({ bits, 2 }))
  end)
  edge(64, "1 to 64 bits", function(bits)
    return gk.gather_lse(gk.zeros({ 1, bits, 2 }), { 0 }, { 0 }, { 0 })
  end)
end

LIMITS["codes in one call"] = function()
  edge(MOST_I32, "codes must be fewer than 2^31", function(count)
    return gk.hamming_topk({}, vast({ count }, "i64"), 1)
  end)
  local codes = vast({ MOST_I32 + 1 }, "i64")
  refuses("fewer than 2^31", gk.gather_lse, gk.zeros({ 1, 8, 2 }), codes, { 0 }, codes)
end

LIMITS["labels in the sets of `gather_lse`"] = function()
  for dtype, bits in pairs({ i32 = 32, i64 = 64 }) do
    edge(256 // bits, "x_labels must be masks of at most 256 bits", function(elements)
      local sets = gk.ones({ 1, elements }, { dtype = dtype })
      return gk.gather_lse(gk.zeros({ 1, 8, 2 }), { 0 }, sets, sets, { label_sets = true })
    end)
  end
end

-- ---- Layouts ----

LIMITS["block size"] = function()
  local text = "block must be a power of two from 1 to 128"
  edge(128, text, function(block)
    return full({ rows = 1, block = block })
  end)
  refuses(text, full, { rows = 1, block = 256 })
end

LIMITS["batch, rows or columns"] = function()
  for _, axis in ipairs({ "batch", "rows", "cols" }) do
    local shape = { rows = 0, cols = 0, block = 128 }
    shape[axis] = MOST_I32 + 1
    refuses(axis .. " must be from 0 to 2147483647", full, shape)
  end
end

LIMITS["block rows or block columns"] = function()
  refuses("fewer than 2147483647 block rows", full, { rows = MOST_I32, cols = 0 })
  refuses("fewer than 2147483647 block rows", full, { batch = MOST_I32, rows = 0, cols = 1 })
end

LIMITS["present blocks"] = function()
  refuses("at least 2147483648 blocks", full, { rows = 2 ^ 15, cols = 2 ^ 16 })
  refuses("the most is 2147483647", gk.layout.causal, { rows = 2 ^ 16, block = 1 })
end

LIMITS["block rows and columns of a stored layout"] = function()
  edge(2 ^ 20, "its 0 blocks allow 1048576", function(rows)
    return gk.layout.import(full({ rows = rows, cols = 0 }):export())
  end)
end

-- ---- Files ----

-- A file of this size that starts with `head`. The rest is a hole, which takes no room.
local function holed(path, head, size)
  local file <close> = assert(io.open(path, "wb"))
  assert(file:write(head) and file:seek("set", size - 1) and file:write("\0"))
  return path
end

LIMITS["safetensors header or shard index"] = function(path)
  local size = 100000001
  refuses("100000000", gk.load, holed(path("a"), string.pack("<I8", size) .. "{", 8 + size))
  refuses("100000000", gk.load, holed(path("a.index.json"), "{", size))
end

LIMITS["nesting of JSON"] = function(path)
  edge(2048, "depth", function(depth)
    local lists = ("["):rep(depth - 1) .. ("]"):rep(depth - 1)
    local index = ('{"weight_map": {}, "more": %s}'):format(lists)
    return gk.inspect(scratch.write(path("a.index.json"), index))
  end)
end

LIMITS["npy header"] = function(path)
  local fields = "{'descr': '|u1', 'fortran_order': False, 'shape': (), }"
  edge(MIB, "1048576", function(bytes)
    local header = string.pack("<s4", fields .. (" "):rep(bytes - #fields - 1) .. "\n")
    return gk.load(scratch.write(path("a.npy"), "\x93NUMPY\2\0" .. header .. "\7"))
  end)
end

LIMITS["a JSON text"] = function(path)
  refuses("100000000", gk.json.load, holed(path("a.json"), "{", 100000001))
end

LIMITS["an npz file"] = function(path)
  refuses("2 GiB", gk.load, holed(path("a.npz"), "PK\3\4", MOST_I32 + 1))
  refuses("2000000000", gk.save, path("b.npz"), { x = vast({ 2000000000 }, "u8") })
end

LIMITS["a CSV file"] = function(path)
  refuses("1 GiB", gk.csv.load, holed(path("a.csv"), "1", 1024 * MIB + 1))
  edge(MIB, "2^20", function(columns)
    return gk.csv.load(scratch.write(path("b.csv"), "1" .. (","):rep(columns - 1)))
  end)
end

LIMITS["a model's `config.json`"] = function()
  local function outline(fields)
    return gk.nn.skip_init(gk.models.new, models.config("llama", fields))
  end
  refuses("10000", outline, { num_hidden_layers = 10001 })
  edge(1 << 30, "at most 1073741824", function(size)
    return outline({ vocab_size = size })
  end)
end

LIMITS["a `PagedCache`"] = function()
  edge(10000, "from 1 to 10000", gk.nn.PagedCache)
  edge(1 << 29, "from 1 to 536870912", function(page)
    return gk.nn.PagedCache(1, { page = page })
  end)
  local cache = gk.nn.PagedCache(1, { page = 1 << 28 })
  cache:reserve({ 1 }, 1 << 29)
  cache:advance()
  refuses("a sequence may have 536870912 positions", cache.reserve, cache, { 1 })
end

LIMITS["a tokenizer"] = function()
  local function load(change)
    local contents = tokenizer.fallback_contents()
    change(contents)
    return tokenizer.load(contents)
  end
  local function normalizing(steps)
    return load(function(contents)
      contents.added_tokens[2], contents.normalizer.normalizers = nil, steps
    end)
  end
  edge((1 << 21) - 1, "2097151", function(id)
    return load(function(contents)
      contents.model.vocab.z = id
    end)
  end)
  edge(256, "256", function(bytes)
    return load(function(contents)
      contents.added_tokens[2] = { id = 9, content = ("x"):rep(bytes), normalized = false }
    end)
  end)
  edge(16384, "16384", function(bytes)
    local pattern = { Regex = ("x"):rep(bytes) }
    return normalizing({ { type = "Replace", pattern = pattern, content = "" } })
  end)
  edge(62, "steps", function(count)
    return normalizing(copies({ type = "NFC" }, count))
  end)
  edge(256 * 257, "256 times", function(bytes)
    local step = { type = "Replace", pattern = { String = "a" }, content = ("b"):rep(bytes) }
    return normalizing({ step }):encode("a")
  end)
end

LIMITS["a PNG picture"] = function(path)
  edge(8192, "8192", function(width)
    return gk.png.save(path("a.png"), vast({ 1, width, 3 }))
  end)
  edge(1024, "1024", function(panels)
    return gk.png.save(path("a.png"), vast({ panels, 1, 1 }))
  end)
  refuses("2^32", gk.png.save, path("a.png"), vast({ 65536, 65537 }))
end

local function stated_limits()
  local names = {}
  for name in scratch.read("docs/limits.md"):gmatch("\n| ([^|]*) |") do
    names[#names + 1] = name ~= "Limit" and name ~= "---" and name or nil
  end
  return names
end

-- Only a host can reach these, so each has a test in C: its file, and its name.
local IN_C = {
  ["nesting of tables between a host and Lua"] = { "values", "a_hosts_mistakes_are_named" },
  ["a copy by `gk_value_share`"] = { "sharing", "what_cannot_be_shared_is_refused" },
}

describe("docs/limits.md", function()
  it("states the limits that are tested", function()
    local tested, stated = {}, stated_limits()
    for name in pairs(LIMITS) do
      tested[#tested + 1] = name
    end
    for name, test in pairs(IN_C) do
      local source = scratch.read(("tests/c/%s_test.c"):format(test[1]))
      tested[#tested + 1] = source:find("TEST(" .. test[2] .. ")", 1, true) and name or nil
    end
    table.sort(tested)
    table.sort(stated)
    assert.same(tested, stated)
  end)
end)

support.on_each_device("the limit", function(device)
  local path = scratch.folder_per_test()

  -- A refusal that came only after a large allocation would now be one for lack of memory.
  before_each(function()
    gk.set_memory_limit(support.live_bytes() + 512 * MIB, device)
  end)
  after_each(function()
    gk.set_memory_limit(nil, device)
    gk.set_memory_limit(nil, "cpu")
  end)

  for _, name in ipairs(stated_limits()) do
    if not IN_C[name] then
      it("on " .. name .. " holds", function()
        gk.scope(LIMITS[name], path)
      end)
    end
  end

  it("on the CPU's memory stops a layout early", function()
    gk.trim_memory("cpu")
    gk.set_memory_limit(gk.memory("cpu").live + MIB, "cpu")
    local text, rows = "out of memory on cpu: a layout of", 0
    local function whole_row()
      rows = rows + 1
      return 1, math.huge
    end
    refuses(text, gk.layout.from_ranges, whole_row, { rows = MOST_I32, block = 128 })
    assert.equal(0, rows)
    refuses(text, gk.layout.from_ranges, whole_row, { rows = 2 ^ 14, block = 1 })
    assert.is_true(rows < 2 ^ 10)
  end)
end)
