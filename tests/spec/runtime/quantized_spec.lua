-- A quantised tensor as an object: what it can do, and that everything else refuses it.
local functions = require("misuse.functions")
local gk = require("gk")
local mock = require("support.mock")
local samples_of = require("misuse.samples")
local scratch = require("support.scratch")
local support = require("support")

local refuses = support.refuses
local FORMATS = { "fp8", "fp8_rows", "mxfp4" }

local function new(format, shape)
  return gk.quantize(gk.randn(shape or { 2, 130, 160 }), format)
end

local function same(a, b)
  assert.same({ a:dtype(), a:shape() }, { b:dtype(), b:shape() })
  support.close(gk.dequantize(a):to("cpu"), gk.dequantize(b):to("cpu"), 0)
end

support.on_each_device("a quantised tensor", function(device)
  it("tells its shape, format and size, and takes that much memory", function()
    -- Each row of scales is padded to 16 bytes.
    for format, bytes in pairs({ fp8 = 41664, fp8_rows = 45760, mxfp4 = 24960 }) do
      local w, before = gk.ones({ 2, 130, 160 }), support.live_bytes()
      local q = gk.quantize(w, format)
      local grown = support.live_bytes() - before
      assert.is_true(grown >= bytes and grown < 1.3 * bytes)
      assert.same({ "tensor", format, w:device() }, { gk.type(q), q:dtype(), q:device() })
      assert.same({ 2, 160, 41600, bytes }, { #q, q:size(-1), q:numel(), q:nbytes() })
      assert.same({ true, false }, { q:is_quantized(), w:is_quantized() })
      local text = "tensor %s [2, 130, 160] on %s (quantised, %d bytes)"
      assert.equal(text:format(format, w:device(), bytes), tostring(q))
      q:free()
      w:free()
    end
    assert.equal(24, gk.ones({ 4 }, { dtype = "bf16" }):expand({ 3, 4 }):nbytes())
  end)

  it("is copied within its format, and between devices", function()
    for _, format in ipairs(FORMATS) do
      local q, other = new(format), new(format)
      local copy, alias, on_cpu = q:clone(), q:to(format), q:to("cpu", format):clone()
      assert.equal("cpu", on_cpu:device())
      same(on_cpu:to({ device = device, dtype = format }), q)
      assert.equal(q, q:copy_(other))
      same(alias:contiguous(), other)
      same(q:copy_(q), other)
      same(q:copy_(on_cpu), copy)
      same(on_cpu:copy_(other), other)
    end
  end)

  it("is converted only by quantize and dequantize", function()
    local q, w = new("fp8"), gk.ones({ 2, 130, 160 })
    for _, where in ipairs({ "cpu", device }) do
      refuses("cannot convert fp8 to f32: use dequantize", q.to, q, where, "f32")
      refuses("cannot convert fp8 to f32: use dequantize", w.copy_, w, q:to(where))
      refuses("cannot convert f32 to fp8: use quantize", w.to, w, where, "fp8")
      refuses("cannot convert f32 to fp8: use quantize", q.copy_, q, w:to(where))
      refuses("cannot convert mxfp4 to fp8", q.copy_, q, new("mxfp4"):to(where))
      local one = new("fp8", { 130, 160 }):to(where)
      refuses("must have shape [2, 130, 160], got [130, 160]", q.copy_, q, one)
    end
    refuses("cannot convert fp8 to bf16", gk.cast, q, "bf16")
    refuses("self is quantised (fp8): dequantize it first", q.copy_, q, 0)
    refuses("self is quantised (fp8): dequantize it first", q.copy_, q, { 1 })
    refuses("x is quantised (fp8)", gk.pad, q, { 1, 1 }, { value = 0.5 })
    refuses("x is quantised (fp8)", gk.scatter, q, 1, gk.zeros({ 1, 1, 1 }, { dtype = "i64" }), 0.5)
    local plain = 'dtype must be a plain dtype, got "fp8": gk.quantize makes'
    refuses(plain, gk.zeros, { 2, 32 }, { dtype = "fp8" })
    refuses(plain, gk.tensor, { { 1 } }, { dtype = "fp8" })
    refuses(plain, gk.cast, w, "fp8")
    refuses(plain, w.to, w, { dtype = "fp8" })
    refuses("one of f32, f16, bf16, f64, i32, i64, u8, bool, got", gk.cast, w, "fp4")
    refuses("x is quantised (fp8): give a dtype", gk.zeros_like, q)
    assert.same(q:shape(), gk.zeros_like(q, { dtype = "f16" }):shape())
  end)

  it("leaves scopes and profiles as any tensor does", function()
    local before = support.live_bytes()
    local lost
    local q = gk.scope(function()
      lost = new("fp8")
      return new("mxfp4")
    end)
    assert.equal("tensor (freed)", tostring(lost))
    assert.matches(
      "dequantize",
      tostring((gk.profile(function()
        gk.dequantize(q):free()
      end)))
    )
    q:free()
    assert.equal(before, support.live_bytes())
  end)

  it("is made, copied and read inside a graph #graph", function()
    for _, format in ipairs(FORMATS) do
      local w, kept, y = gk.randn({ 130, 160 }), new(format, { 130, 160 }), gk.zeros({ 130, 160 })
      local step = gk.capture(function()
        local codes, scales = gk.quantize(w, format):parts()
        y:copy_(gk.dequantize(kept:copy_(gk.quantized(codes, scales, format))))
      end)
      for _ = 1, 4 do
        w:copy_(gk.randn(w:shape()))
        step()
        support.close(y, gk.dequantize(gk.quantize(w, format)), 0)
      end
    end
  end)
end)

-- ---- In the place of every tensor of every function ----

-- These take a quantised tensor somewhere, or pass it on unread. So may any layer or optimiser.
local TAKERS = [[
  dequantize keep scope type save dist.broadcast dist.broadcast_ dist.broadcast_parameters
  dist.average_gradients dist.gather_state matmul fused_linear gmm moe experts gradcheck
  tensor.clone tensor.contiguous tensor.device tensor.dtype tensor.free tensor.is_quantized
  tensor.nbytes tensor.numel tensor.parts tensor.shape tensor.size tensor.__close tensor.__gc
  tensor.__len tensor.__tostring tensor.matmul op.__tostring
]]

local function may_accept(name)
  name = name:gsub("^gk%.", ""):gsub("%.forward$", "")
  return TAKERS:find("%s" .. name:gsub("%.", "%%.") .. "%s")
    or name:find("^nn%.")
    or name:find("^optim")
end

-- The paths to the tensors in a table, and in the plain tables in it.
local function tensor_paths(holder, path, found)
  for key, value in pairs(holder) do
    local inner = { table.unpack(path) }
    inner[#inner + 1] = key
    if gk.type(value) == "tensor" then
      found[#found + 1] = inner
    elseif type(value) == "table" and not getmetatable(value) then
      tensor_paths(value, inner, found)
    end
  end
  return found
end

-- Gives a tensor's place to a quantised one, of as nearly the same shape as the format allows.
local function plant(holder, path, format)
  for i = 1, #path - 1 do
    holder = holder[path[i]]
  end
  local shape = holder[path[#path]]:shape()
  while #shape < 2 do
    table.insert(shape, 1, 1)
  end
  shape[#shape] = format == "mxfp4" and 32 * math.ceil(shape[#shape] / 32) or shape[#shape]
  holder[path[#path]] = new(format, shape)
end

support.on_each_device("every function", function()
  local folder = scratch.folder_per_test()

  -- The message of a refusal, or nil.
  local function try(entry, sample, path, format)
    local arguments = table.pack(sample(folder()))
    plant(arguments, path, format)
    local ok, message = pcall(entry.fn, table.unpack(arguments, 1, arguments.n))
    return not ok and message or nil
  end

  it("refuses a quantised tensor, unless it is made for one", function()
    gk.seed(1)
    local refused, told = 0, 0
    for _, entry in ipairs(functions) do
      for _, sample in ipairs(samples_of(entry.name)) do
        local paths = gk.scope(function()
          return tensor_paths(table.pack(sample(folder())), {}, {})
        end)
        for _, path in ipairs(paths) do
          for _, format in ipairs(FORMATS) do
            local message = gk.scope(try, entry, sample, path, format)
            local place = ("%s, with %s at %s"):format(entry.name, format, table.concat(path, "."))
            assert(message or may_accept(entry.name), place .. ", raised no error")
            if message then
              assert(not message:find("attempt to "), place .. ", said: " .. message)
              refused, told = refused + 1, told + (message:find("dequantize") and 1 or 0)
            end
          end
        end
      end
    end
    gk.sync()
    assert.is_true(refused > 3000 and told > 0.8 * refused, told .. " of " .. refused)
  end)
end)

mock.repeat_spec("a quantised tensor works on a mock GPU", "a quantised tensor #cuda", 5, true)
