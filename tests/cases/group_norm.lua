local inputs = require("support.inputs")
local references = require("support.references")

local randn = inputs.randn

local function reference(x, groups, weight, bias, options)
  local is_nchw = options.format == "nchw"
  local nchw = is_nchw and x or x:transpose(2, 3)
  local normal = references.standardised(nchw:reshape({ #x, groups, -1 })):reshape(nchw:shape())
  local y = normal:transpose(2, 3) * (weight or 1) + (bias or 0)
  y = options.act and y:silu() or y
  return is_nchw and y:transpose(2, 3) or y
end

return function(case)
  local small, row = { small = true, reference = reference }, inputs.positive({ 4 })
  case("group_norm", { randn({ 3, 5, 4 }), 2, row, row, { act = "silu" } }, small)
  case("group_norm", { randn({ 3, 4, 5 }), 2, nil, nil, { format = "nchw" } }, small)

  local function in_both_formats(pixels, channels, groups, algo, dtypes)
    local weight = inputs.positive({ channels }, { dtype = "f32" })
    local bias = randn({ channels }, { dtype = "f32" })
    for _, format in ipairs({ "nhwc", "nchw" }) do
      local x = randn(format == "nhwc" and { 2, pixels, channels } or { 2, channels, pixels })
      local arguments = { x, groups, weight, bias, { act = "silu", algo = algo, format = format } }
      case("group_norm", arguments, { dtypes = dtypes, reference = reference })
    end
  end
  for _, algo in ipairs({ "one_pass", "two_pass" }) do
    in_both_formats(200, 80, 2, algo)
    in_both_formats(200, 40, 4, algo)
    in_both_formats(33, 15, 3, algo)
  end
  in_both_formats(8200, 8, 1, "one_pass")
  in_both_formats(8201, 7, 1, "one_pass", { "f16" })

  -- A team of lanes takes each of these groups.
  for _, sizes in ipairs({ { 1, 16 }, { 3, 3 }, { 8, 2 } }) do
    local pixels, width = table.unpack(sizes)
    local weight = inputs.positive({ 32 * width })
    local settings = { dtypes = { "bf16" }, reference = reference }
    case("group_norm", { randn({ 70, pixels, 32 * width }), 32, weight, weight, {} }, settings)
    local nchw = { format = "nchw" }
    case("group_norm", { randn({ 70, 32 * width, pixels }), 32, weight, weight, nchw }, settings)
  end

  -- On Hopper the first two take large clusters, and the last a persistent grid, in several rounds.
  for _, shape in ipairs({ { 1, 40000, 8 }, { 1, 90000, 8 }, { 3, 30001, 128 } }) do
    local groups, weight = shape[3] > 8 and 2 or 1, inputs.positive({ shape[3] }, { dtype = "f32" })
    case(
      "group_norm",
      { randn(shape), groups, weight, nil, { algo = "one_pass" } },
      { dtypes = { "bf16" }, reference = reference, large = true, family = "large_group_norm" }
    )
  end
end
