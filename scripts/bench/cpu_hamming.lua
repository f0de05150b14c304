-- hamming_topk on the CPU. scripts/peers_faiss.py times the same cases in FAISS.
local gk = require("gk")

-- Queries, codes, and the values of k.
local SHAPES = {
  { 1, 10000, { 1, 10, 100, 1000, 10000 } },
  { 1, 1000000, { 1, 10, 100, 1000, 1000000 } },
  { 1, 10000000, { 1, 10, 100, 1000 } },
  { 1000, 10000, { 1, 10, 100, 1000, 10000 } },
  { 1000, 100000, { 1, 10, 100, 1000 } },
}
local LARGEST = { 1000, 10000000, { 100 } } -- for random codes of 64 bits alone
local CLUSTERS = 100

-- In pairs of a query and a code: a sample has at least the first, and one will do from the second.
local SAMPLE_PAIRS, LONG_PAIRS = 1000000, 1000000000

---@param count integer
---@return gk.Tensor codes with 64 random bits
local function random_codes(count)
  return gk.bor(gk.shl(gk.randint(2 ^ 32, { count }), 32), gk.randint(2 ^ 32, { count }))
end

---A clustered code is one of the centres, with each bit flipped one time in 16.
---@param count integer
---@param centres gk.Tensor?
---@return gk.Tensor
local function draw(count, centres)
  local codes = random_codes(count)
  if not centres then
    return codes
  end
  for _ = 2, 4 do
    codes = gk.band(codes, random_codes(count))
  end
  return gk.bxor(codes, centres:index_select(1, gk.randint(CLUSTERS, { count })))
end

---@param bench bench.Bench
---@param kind "random"|"clustered"
---@param bits integer
---@param shape table
local function time_shape(bench, kind, bits, shape)
  local query_count, count, ks = table.unpack(shape)
  local names = {}
  for i, k in ipairs(ks) do
    names[i] = ("cpu_hamming/%s/%db/%dx%d/k%d"):format(kind, bits, query_count, count, k)
  end
  if not bench.wants(table.unpack(names)) then
    return
  end
  local centres = kind == "clustered" and random_codes(CLUSTERS) or nil
  local queries, codes = gk.scope(draw, query_count, centres), gk.scope(draw, count, centres)
  local steps = math.ceil(SAMPLE_PAIRS / (query_count * count))
  local samples = query_count * count < LONG_PAIRS and 3 or 1
  for i, k in ipairs(ks) do
    bench.time(names[i], function()
      for _ = 1, steps do
        local distances, indices = gk.hamming_topk(queries, codes, k, { bits = bits })
        distances:free()
        indices:free()
      end
    end, { steps = steps, least_of = samples })
  end
end

---@param bench bench.Bench
return function(bench)
  if gk.device() ~= "cpu" then
    return print("cpu_hamming is left out: it needs --device cpu")
  end
  for _, kind in ipairs({ "random", "clustered" }) do
    for _, bits in ipairs({ 16, 32, 64 }) do
      for _, shape in ipairs(SHAPES) do
        gk.scope(time_shape, bench, kind, bits, shape)
      end
    end
  end
  gk.scope(time_shape, bench, "random", 64, LARGEST)
end
