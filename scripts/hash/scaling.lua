-- Scales each column by itself, so that units, offsets and outliers do not matter.
local gk = require("gk")

local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
local in_chunks = dofile(here .. "/chunks.lua")

local scaling = {}

local SAMPLE_ROWS = 1000 -- from which a column's centre and spread are taken
local WITHIN_SPREAD = 0.8 -- the share of a column's values
local FARTHEST, LEAST_DEVIATION = 3, 0.6 -- in spreads
local LEAST_F32, MOST_F32 = 1e-37, 3e38
local WIDE_DTYPES = { f64 = "f64", i32 = "i64", i64 = "i64" } -- those that f32 cannot hold

---@class hash.Scaling each is [D]
---@field centres gk.Tensor f32, unless the training's features were wider: then f64 or i64
---@field spreads gk.Tensor f64
---@field means gk.Tensor f32, of the values after the outliers are cut off
---@field deviations gk.Tensor f32, of the same

---@param values number[] which it sorts
---@param share number below 1
---@return number? quantile nil if there are no values
local function quantile(values, share)
  table.sort(values)
  return values[math.floor(#values * share) + 1]
end

---A column's centre is its median, and its spread the distance from there that most values stay
---within. Values at the centre do not count, so a column that is mostly 0 is not blown up.
---@param sample gk.Tensor [rows, D]
---@return gk.Tensor centres
---@return gk.Tensor spreads
local function measure_columns(sample)
  local dtype, centres, spreads = WIDE_DTYPES[sample:dtype()] or "f32", {}, {}
  for column, values in ipairs(sample:to(dtype):transpose(1, 2):totable()) do
    local centre, distances = quantile(values, 0.5), {}
    for _, value in ipairs(values) do
      distances[#distances + 1] = value ~= centre and math.abs(value - centre) or nil
    end
    centres[column], spreads[column] = centre, quantile(distances, WITHIN_SPREAD) or LEAST_F32
  end
  return gk.tensor(centres, { dtype = dtype }), gk.tensor(spreads, { dtype = "f64" })
end

---(x - centres) / spreads, as f32. For centres that are wider, Lua does the arithmetic, since a
---cast would round away the digits that follow a large offset.
---@param x gk.Tensor
---@param centres gk.Tensor
---@param spreads gk.Tensor
---@return gk.Tensor
local function rescale(x, centres, spreads)
  if centres:dtype() == "f32" then
    return (x:to("f32") - centres) / gk.clamp(spreads:to("f32"), LEAST_F32, MOST_F32)
  end
  local rows = x:to(WIDE_DTYPES[x:dtype()] or "f64"):totable()
  local centre_of, spread_of = centres:totable(), spreads:totable()
  for _, row in ipairs(rows) do
    for column, value in ipairs(row) do
      row[column] = (value - centre_of[column]) / spread_of[column]
    end
  end
  return gk.tensor(rows)
end

---@param features gk.Tensor
---@param centres gk.Tensor
---@param spreads gk.Tensor
---@return gk.Tensor
local function cut_off_outliers(features, centres, spreads)
  return in_chunks(features, features:size(2), function(x)
    return gk.clamp(rescale(x, centres, spreads), -FARTHEST, FARTHEST)
  end)
end

---Measures the training rows, and scales all the rows as scaling.apply would.
---@param features gk.Tensor [N, D]
---@param training gk.Tensor row numbers, in random order
---@return gk.Tensor scaled f32
---@return hash.Scaling
function scaling.fit(features, training)
  local sample = features:index_select(1, training:narrow(1, 1, math.min(#training, SAMPLE_ROWS)))
  local centres, spreads = measure_columns(sample)
  local cut = cut_off_outliers(features, centres, spreads)
  local means = cut:index_select(1, training):mean(1)
  local centred = cut - means
  local deviations = (centred:index_select(1, training) ^ 2):mean(1):sqrt()
  deviations = gk.maximum(deviations, LEAST_DEVIATION)
  return centred / deviations,
    { centres = centres, spreads = spreads, means = means, deviations = deviations }
end

---@param by hash.Scaling
---@param features gk.Tensor [N, D], of any dtype
---@return gk.Tensor scaled f32
function scaling.apply(by, features)
  return (cut_off_outliers(features, by.centres, by.spreads) - by.means) / by.deviations
end

return scaling
