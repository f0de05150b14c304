-- Each collective against its definition. Every rank draws all ranks' inputs from the same seed.
local t = ...
local gk = require("gk")
local dist = gk.dist
local rank, size = dist.rank(), dist.size()
local is_last = rank == size - 1

local DTYPES = { "f32", "f16", "bf16", "f64", "i32", "i64", "u8", "bool" }

local function small_integers(shape, dtype)
  return gk.randint(dtype == "bool" and 2 or 20, shape):to(dtype)
end

t.case("the ranks are distinct, and their shares cover a count", function()
  t.close(dist.all_gather(gk.tensor(rank)), gk.arange(size):to("f32"))
  assert(dist.local_rank() == rank)
  for count = 0, 7 do
    local all = gk.arange(count)
    t.close(dist.all_gather(all:narrow(1, dist.share(count))), all)
  end
end)

t.case("broadcast copies any dtype from any root, and into views", function()
  for i, dtype in ipairs(DTYPES) do
    local all, root = small_integers({ size, 3, 5 }, dtype), i % size
    local own = all[rank + 1]:clone()
    t.close(dist.broadcast(own, { root = root }), all[root + 1])
    t.close(own, all[rank + 1])
    dist.broadcast_(own:narrow(2, 2, 2), { root = root })
    t.close(own:narrow(2, 2, 2), all[root + 1]:narrow(2, 2, 2))
    t.close(own:narrow(2, 4, 2), all[rank + 1]:narrow(2, 4, 2))
  end
  t.close(dist.broadcast(gk.ones({ 0, 2 })), gk.ones({ 0, 2 }))
end)

t.case("broadcast copies a quantised tensor, and compares the ranks' formats", function()
  local all = gk.randn({ size, 130, 160 })
  for _, format in ipairs({ "fp8", "mxfp4" }) do
    local got = dist.broadcast(gk.quantize(all[rank + 1], format), { root = size - 1 })
    t.close(gk.dequantize(got), gk.dequantize(gk.quantize(all[size], format)))
  end
  local ok, message = pcall(dist.broadcast_, gk.quantize(all[1], is_last and "fp8" or "mxfp4"))
  assert(ok == (size == 1) and (ok or message:find("mxfp4 [130, 160]", 1, true)), message)
end)

t.case("all_reduce has four reductions", function()
  for _, dtype in ipairs({ "f32", "f16", "bf16", "f64", "i32", "i64" }) do
    for _, reduce in ipairs({ "sum", "max", "min", dtype:find("f") and "mean" or nil }) do
      local all = small_integers({ size, 4, 3 }, "f32") - 10
      local own = all[rank + 1]:to(dtype):transpose(1, 2)
      local want = all[reduce](all, 1):to(dtype):transpose(1, 2)
      t.close(dist.all_reduce(own, { reduce = reduce }), want, reduce == "mean" and 1e-6 or 0)
    end
  end
  local large = (1 << 60) + 1
  assert(dist.all_reduce(gk.full({}, large, { dtype = "i64" })):item() == size * large)
  t.close(dist.all_reduce(gk.ones({ 0 })), gk.ones({ 0 }))
end)

t.case("all_reduce sums 16-bit floats in f32", function()
  local x = gk.full({ 2 }, 60000, { dtype = "f16" })
  t.close(dist.all_reduce(x, { reduce = "mean" }), x)
end)

t.case("all_reduce_ takes a list that needs several buffers", function()
  local list, count = {}, 1 << 24
  for i, shape in ipairs({ { 3 }, {}, { 0 }, { count }, { 2, 5 }, { 7 } }) do
    list[i] = gk.full(shape, i + rank, { dtype = i == 5 and "bf16" or "f32" })
  end
  assert(dist.all_reduce_(list, { reduce = "max" }) == list)
  for i, x in ipairs(list) do
    assert(x:numel() == 0 or x:min():item() == i + size - 1 and x:max():item() == i + size - 1)
  end
  dist.all_reduce_({})
end)

t.case("all_gather and all_to_all move uneven rows, and none", function()
  for turn = 1, 24 do
    local dtype, width = DTYPES[turn % #DTYPES + 1], math.random(0, 5)
    local inputs, arriving, from_each, sent = {}, {}, {}, nil
    for from = 1, size do
      local parts, counts = {}, {}
      for to = 1, size do
        counts[to] = math.random(0, 1) * math.random(1, 4)
        parts[to] = small_integers({ counts[to], width }, dtype)
      end
      inputs[from] = gk.cat(parts, 1)
      arriving[from], from_each[from] = parts[rank + 1], counts[rank + 1]
      sent = from == rank + 1 and counts or sent
    end
    local strided = inputs[rank + 1]:transpose(1, 2):contiguous():transpose(1, 2)
    local all, rows = dist.all_gather(strided)
    t.close(all, gk.cat(inputs, 1))
    assert(#rows == size and rows[size] == inputs[size]:size(1))
    local y, received = dist.all_to_all(strided, sent)
    t.close(y, gk.cat(arriving, 1))
    assert(table.concat(received, " ") == table.concat(from_each, " "))
    t.close(dist.all_to_all(y, received), inputs[rank + 1])
  end
end)

t.case("a wrong argument on one rank is an error on all, and the job goes on", function()
  local x, counts = gk.ones({ size }), gk.ones({ size }, { dtype = "i64" }):totable()
  counts[1] = is_last and 0 or 1
  local sum = ("counts add up to %d, but x has %d rows"):format(size - 1, size)
  local whose = is_last and "" or (" (on rank %d)"):format(size - 1)
  t.refuses(sum .. whose, dist.all_to_all, x, counts)
  counts[1] = -1
  t.refuses("counts holds -1, outside 0 .. " .. size, dist.all_to_all, x, counts)
  t.refuses("x must be f32", dist.all_reduce, is_last and x:to("i32") or x, { reduce = "mean" })
  t.refuses("the first tensor is f32, but another is i32", dist.all_reduce_, { x, x:to("i32") })
  t.close(dist.all_reduce(x), x * size)
end)

t.case("a lack of memory on one rank is an error on all", function()
  local x = gk.ones({ 1 << 16 })
  gk.trim_memory()
  gk.set_memory_limit(is_last and gk.memory().live + 1024 or nil)
  t.refuses("out of memory", dist.all_gather, x)
  gk.set_memory_limit(nil)
  assert(dist.all_gather(x):numel() == size << 16)
end)

if size > 1 then
  t.case("calls that differ are an error on all ranks", function()
    local x, other = gk.ones({ 2, 3 }), gk.ones({ 2, 4 })
    local text = ("the ranks are out of step: rank 0 is at dist.all_reduce(f32 [2, 3] on %s, sum)")
    t.refuses(text:format(gk.device():match("%a+")), dist.all_reduce, is_last and other or x)
    t.refuses("at dist.all_gather(rows of f32 [4]", dist.all_gather, is_last and other or x)
    t.refuses("at dist.barrier", is_last and dist.barrier or function()
      dist.broadcast(x)
    end)
    t.refuses("root 1", dist.broadcast, x, { root = is_last and 1 or 0 })
    t.refuses("out of step", dist.all_reduce_, { x, is_last and other or x:clone() })
    t.close(dist.all_reduce(x), x * size)
  end)
end

if gk.device() ~= "cpu" then
  t.case("NCCL's collectives can be captured, and those through the host say why not", function()
    local x = gk.ones({ 5 })
    local step = gk.capture(function()
      return dist.all_gather(dist.all_reduce(x * 2, { reduce = "mean" }))
    end)
    step()
    if dist.transport() == "mpi" then
      return t.refuses("it goes through host memory, so it cannot be captured", step)
    end
    for turn = 1, 3 do
      x:fill_(turn)
      t.close(step(), gk.full({ 5 * size }, 2 * turn), 1e-6)
    end
  end)
end
