-- Writes the first inputs of a fuzz target into a folder, with gk's own writers where they can:
--
--   gk tests/fuzz/seeds.lua TARGET FOLDER
local gk = require("gk")

local DTYPES = { "f32", "f16", "bf16", "f64", "i32", "i64", "u8", "bool" }
local SHAPES = { {}, { 0, 3 }, { 5 }, { 2, 3 }, { 2, 1, 2, 1, 1, 1, 1, 2 } }

local target, folder = arg[1], arg[2]
local count = 0

local function add(bytes)
  count = count + 1
  local file = assert(io.open(("%s/seed-%d"):format(folder, count), "wb"))
  assert(file:write(bytes) and file:close())
end

-- Removes a file, and gives its bytes.
local function take(name)
  local file = assert(io.open(folder .. "/" .. name, "rb"))
  local bytes = file:read("a")
  assert(file:close() and os.remove(folder .. "/" .. name))
  return bytes
end

local function saved(name, value, options)
  gk.save(folder .. "/" .. name, value, options)
  return take(name)
end

local function tensor(dtype, shape)
  return gk.randint(100, shape):to(dtype)
end

local function mixed_table()
  local layout = gk.layout.causal({ rows = 3, block = 2 })
  local sparse = gk.sparse.from_dense(tensor("f16", { 3, 3 }), layout)
  return { l = layout, s = sparse, ["größe"] = tensor("f32", { 2 }) }
end

local function quantized(format)
  return gk.quantize(tensor("f32", format == "mxfp4" and { 2, 1, 32 } or { 2, 5 }), format)
end

local TARGETS = {}

-- gk writes neither Fortran order nor big-endian data, so those are edits of the same length.
function TARGETS.npy()
  for i, dtype in ipairs(DTYPES) do
    add(saved("t.npy", tensor(dtype, SHAPES[i % #SHAPES + 1])))
  end
  for _, shape in ipairs(SHAPES) do
    local bytes = saved("t.npy", tensor("i32", shape))
    add((bytes:gsub("<i4", ">u4", 1):gsub("False", "True ", 1)))
  end
end

function TARGETS.npz()
  for i, dtype in ipairs(DTYPES) do
    local tensors = { a = tensor(dtype, SHAPES[i % #SHAPES + 1]), ["größe"] = tensor("u8", { 2 }) }
    add(saved("t.npz", tensors, { compress = i % 2 == 0 }))
  end
end

-- gk writes no fp8 without scales: there a long name makes room for the longer dtype.
function TARGETS.safetensors()
  for _, dtype in ipairs({ "E4M3", "E5M2", "E4M3FNUZ", "E5M2FNUZ", "E8M0" }) do
    local name = ("n"):rep(#dtype + 2)
    local bytes = saved("t", { [name] = tensor("u8", { 4 }) })
    add((bytes:gsub(name .. '":{"dtype":"U8', 'n":{"dtype":"F8_' .. dtype, 1)))
  end
  for i, dtype in ipairs(DTYPES) do
    add(saved("t", { a = tensor(dtype, SHAPES[i % #SHAPES + 1]), b = tensor("u8", { 2 }) }))
  end
  for _, format in ipairs({ "fp8", "fp8_rows", "mxfp4" }) do
    add(saved("t", { q = quantized(format) }))
  end
  local values = mixed_table()
  for _, name in ipairs({ "l", "s", "größe" }) do
    add(saved("t", { [name] = values[name] }, { metadata = { step = "1" } }))
  end
end

function TARGETS.index()
  local plain = { a = tensor("f32", { 2 }), b = tensor("u8", { 3 }), c = tensor("i64", {}) }
  local halved = { { q = quantized("fp8"), r = quantized("mxfp4") }, 1 }
  local cases = { { plain, 1 }, { plain, 12 }, { plain, 99 }, { mixed_table(), 150 }, halved }
  for _, case in ipairs(cases) do
    local options = { shard_bytes = case[2], metadata = { step = "1" } }
    local files = { saved("m.index.json", case[1], options) }
    local shards = tonumber(files[1]:match("%-of%-(%d+)"))
    for i = 1, shards do
      files[i + 1] = take(("m-%05d-of-%05d.safetensors"):format(i, shards))
    end
    add(table.concat(files, "<shard>"))
  end
end

-- The elements of an npy file follow its first newline after the header's length.
local function elements(t)
  return saved("t.npy", t):match("\n(.*)", 11)
end

function TARGETS.sparse()
  for shift = 0, 7 do
    local block = 1 << shift
    local shape = { batch = block < 64 and 2 or 1, rows = block + 1, cols = block, block = block }
    local row = { rows = block, cols = 4 * block, block = block, density = 0.5, seed = 1 }
    for _, layout in ipairs({ gk.layout.causal(shape), gk.layout.random(row) }) do
      local parts = layout:export()
      local tables = elements(parts.blocks) .. elements(parts.masks)
      add(elements(parts.shape) .. string.char(#parts.blocks) .. tables)
    end
  end
end

function TARGETS.csv()
  add("1,2,3\n4,5,6\n")
  add("# a b\n1.0e+00 2.5e+00\n3.0e+00  4.0e+00\n")
  add("\u{FEFF}sep=;\r\nTitle;;\r\n;;\r\nx;y;kind\r\n0,25;1.200,50 €;ö\r\n(3);NA;b\r\n\r\nNote\r\n")
  add(',0,1\n0,25%,"$1,200.50"\n1,TRUE,-inf\n')
  add('"a"\t"b"\n"p"\t12,34,567\t"x ""y""\nz"\n')
  add("\xFF\xFEa\0\n\0001\0\n\0")
end

function TARGETS.json()
  add('{"a": [1, -2.5e3, NaN, -Infinity, null, true], "\\u00e9\\ud83d\\ude00": {"": "\\u0000"}}')
  add("\u{FEFF}[-9223372036854775808, 1000000000000000019884624838656, [[[]]], {}]")
end

-- A file, a zero byte and a text.
function TARGETS.tokenizer()
  local tiny = dofile((arg[0]:match("(.*)/") or ".") .. "/../support/tokenizer.lua")
  local text = "<s>a b b  Tao's 123 e\u{301}\u{323}é\r\n中<s> "
  local function add_with(pre_tokenizer, decoder)
    local contents = tiny.fallback_contents()
    contents.normalizer = not pre_tokenizer and contents.normalizer or nil
    contents.pre_tokenizer, contents.decoder = pre_tokenizer, decoder or contents.decoder
    add(gk.json.encode(contents) .. "\0" .. text)
  end
  local byte_level = { type = "ByteLevel", add_prefix_space = true }
  local metaspace = { type = "Metaspace", replacement = "▁", prepend_scheme = "first" }
  local pattern = { Regex = [[(?i:'s|[lv]e)|[^\r\p{L}\d]?+\w{1,3}|\s+(?!\S)|\x41\u00e9$]] }
  local steps = {
    { type = "Split", pattern = pattern, behavior = "MergedWithNext", invert = false },
    { type = "Digits", individual_digits = true },
    byte_level,
  }
  add_with()
  add_with(metaspace, metaspace)
  add_with({ type = "Sequence", pretokenizers = steps }, byte_level)
end

gk.set_device("cpu")
assert(TARGETS[target] and folder, "usage: seeds.lua TARGET FOLDER")
TARGETS[target]()
