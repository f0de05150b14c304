-- Mutation testing: runs a spec on a stand-in for gk that makes one result of one op too large.
--
-- A site is such a result: "attention forward bf16" or "attention gradient 2 bf16". The dtype is
-- that of the op's first float argument, and gradients count in the order that backward returns
-- them. Methods, operators and the comparison itself still use the real ops.
local collect = require("support.collect")
local compare = require("support.compare")
local gk = require("gk")

local plant = {}

---@class Planting
---@field site string? the site that is wrong, if any
---@field factor number by how much
---@field reached table<string, boolean> the sites that a test has passed through

local function site_of(op, gradient, dtype)
  return ("%s %s %s"):format(op, gradient and "gradient " .. gradient or "forward", dtype)
end

-- Notes that a site was reached, and gives its factor. Every other site is multiplied too, by 1, so
-- that a run with no error has all the side effects of one with an error.
local function factor_at(planting, site)
  planting.reached[site] = true
  return site == planting.site and planting.factor or 1
end

local function is_float(value)
  local kind = gk.type(value)
  return (kind == "tensor" or kind == "sparse") and compare.TOLERANCE[value:dtype()] ~= nil
end

local function is_list(value)
  return type(value) == "table" and not gk.type(value)
end

local function first_float_dtype(values)
  for i = 1, values.n or #values do
    local value = values[i]
    local dtype = is_float(value) and value:dtype() or is_list(value) and first_float_dtype(value)
    if dtype then
      return dtype
    end
  end
end

-- Copies, since a ctx may hold the original.
local function scaled(value, planting, site)
  if is_float(value) then
    return value * factor_at(planting, site)
  elseif not is_list(value) then
    return value
  end
  local list = {}
  for key, item in pairs(value) do
    list[key] = scaled(item, planting, site)
  end
  return list
end

-- ---- Stand-ins ----

local function wrap_op(name, op, planting)
  local dtypes = setmetatable({}, { __mode = "k" }) -- of each ctx

  local function forward(fn, ...)
    local dtype, results = first_float_dtype(table.pack(...)), table.pack(fn(...))
    results[1] = scaled(results[1], planting, site_of(name, nil, dtype))
    if fn ~= op then
      dtypes[results[2]] = dtype
    end
    return table.unpack(results, 1, results.n)
  end

  local function scale_each(gradients, dtype)
    for i, gradient in pairs(gradients) do
      gradients[i] = scaled(gradient, planting, site_of(name, i, dtype))
    end
  end

  local function backward(fn, ctx, ...)
    local results = table.pack(fn(ctx, ...))
    -- group_gemm gives {da, db, dbias} for each problem.
    for _, gradients in ipairs(name == "group_gemm" and results[1] or { results }) do
      scale_each(gradients, dtypes[ctx])
    end
    return table.unpack(results, 1, results.n)
  end

  return setmetatable({
    forward = function(...)
      return forward(op.forward, ...)
    end,
    backward = function(...)
      return backward(op.backward, ...)
    end,
    backward_into = function(...)
      return backward(op.backward_into, ...)
    end,
  }, {
    __call = function(_, ...)
      return forward(op, ...)
    end,
  })
end

-- An optimiser's result is the change that a step makes to each parameter.
local function wrap_optimizer(name, new, planting)
  return function(parameters, options)
    local optimizer = new(parameters, options)
    local step = optimizer.step
    function optimizer.step()
      local weights, before = {}, {}
      for i, p in ipairs(parameters) do
        weights[i] = optimizer:state()[p.name .. ".master"] or p.value
        before[i] = weights[i]:clone()
      end
      step(optimizer)
      for i, p in ipairs(parameters) do
        local factor = factor_at(planting, site_of(name, nil, p.value:dtype()))
        p.value:copy_(weights[i]:add_((weights[i] - before[i]) * (factor - 1)))
      end
    end
    return optimizer
  end
end

-- gk, with wrappers for the ops that `ops` has as keys, such as "gmm" and "sparse.softmax".
local function stand_in(ops, planting)
  local function over(module, fields)
    return setmetatable(fields, { __index = module })
  end
  local root = over(gk, { sparse = over(gk.sparse, {}), optim = over(gk.optim, {}) })
  for name in pairs(ops) do
    local prefix, key = name:match("^(%w+)%.(.+)")
    local module, wrap = root[prefix or ""] or root, prefix == "optim" and wrap_optimizer or wrap_op
    module[key or name] = wrap(name, assert(module[key or name], name), planting)
  end
  return root
end

-- ---- Running ----

---@class Family
---@field spec string the path of its spec
---@field ops table<string, integer> each op, and how many gradients it has
---@field tests string[] parts of the names of the tests that compare it with a reference. Others
---may compare an op with itself, and would fail only because one side is planted.

local function sites_of(family)
  local sites = {}
  for op, gradients in pairs(family.ops) do
    for dtype in pairs(compare.TOLERANCE) do
      for gradient = 0, gradients do
        sites[#sites + 1] = site_of(op, gradient > 0 and gradient or nil, dtype)
      end
    end
  end
  table.sort(sites)
  return sites
end

local function is_chosen(test, family, device)
  for _, part in ipairs(family.tests) do
    if test.name:find(part, 1, true) then
      return test.name:find("#" .. device, 1, true) and not test.name:find("#slow", 1, true)
    end
  end
end

local function text_of(problem)
  return type(problem) == "table" and problem.message or tostring(problem)
end

-- Whether a comparison in the test fails. Any other failure is an error.
local function notices(test, site)
  local ok, problem = pcall(test.run)
  if not ok and not text_of(problem):find(compare.MISMATCH, 1, true) then
    error(("%s fails outside a comparison, with %s: %s"):format(test.name, site, text_of(problem)))
  end
  return not ok
end

---Multiplies each of a family's sites by `factor` in turn, and lists those that no test notices.
---Each test first runs with no error, which it must pass, and then once for each site that it
---reaches and that no earlier test has noticed.
---@param family Family
---@return string[]
function plant.survivors(family, device, factor)
  local planting, survivors = { factor = factor }, sites_of(family)
  local modules = { gk = stand_in(family.ops, planting), ["support.compare"] = compare }
  for _, test in ipairs(collect(family.spec, modules)) do
    if #survivors > 0 and is_chosen(test, family, device) then
      local reached, left = {}, {}
      planting.site, planting.reached = nil, reached
      local ok, problem = pcall(test.run)
      assert(ok, ("%s fails with no error planted: %s"):format(test.name, text_of(problem)))
      for _, site in ipairs(survivors) do
        planting.site, planting.reached = site, {}
        left[#left + 1] = not (reached[site] and notices(test, site)) and site or nil
      end
      survivors = left
    end
  end
  return survivors
end

return plant
