-- RoPE scaling: the rules that stretch rotary positions over a longer context, read from the fields
-- of a checkpoint's `rope_parameters` or `rope_scaling`.
--
-- Every rule blends a pair's frequency f with the interpolated one, f / factor. They differ in the
-- share of the latter, which grows from the fast pairs to the slow ones.
local _, internal = ...
local check = internal.load("check")

local scaling = {}

local DEFAULT_BASE, TURN = 10000, 2 * math.pi

---@class gk.RotaryScaling
---@field rope_type ("default"|"linear"|"llama3"|"yarn")?
---@field type string? the older name of rope_type
---@field rope_theta number? the base
---@field partial_rotary_factor number? the share of a head's features that is rotated
---@field factor number? how many times longer the context becomes
---@field original_max_position_embeddings number? the context before that
---@field max_position_embeddings number? and after
---@field low_freq_factor number? llama3
---@field high_freq_factor number? llama3
---@field beta_fast number? yarn
---@field beta_slow number? yarn
---@field truncate boolean? yarn
---@field attention_factor number? yarn
---@field mscale number? yarn
---@field mscale_all_dim number? yarn

---@class gk.ScaledRotary
---@field rule string
---@field base number?
---@field features integer?
---@field frequencies number[] in radians per position
---@field scale number

---@type gk.Reader
scaling.a_base = check.number_reader("a finite number of at least 1", function(value)
  return value >= 1 and value < math.huge
end)

local a_share = check.number_reader("a number above 0 and at most 1", function(value)
  return value > 0 and value <= 1
end)

local positive = check.finite_positive

local function required(who, given, name)
  return given[name] or check.fail(who, "the %s rule needs %s", given.rope_type, name)
end

local function original_length(who, given)
  return given.original_max_position_embeddings
    or given.max_position_embeddings
    or required(who, given, "original_max_position_embeddings")
end

---0 up to `first`, 1 from `last` on, and linear between.
local function ramp(value, first, last)
  return math.min(math.max((value - first) / (last - first), 0), 1)
end

local function everywhere()
  return 1
end

-- ---- The rules ----
-- Each gives its factor, the share of the interpolated frequency as a function of a pair's number
-- and frequency, and the scale of the result.

local function default()
  return 1, everywhere, 1
end

local function linear(who, given)
  return required(who, given, "factor"), everywhere, 1
end

---The ramp is linear in the turns that a pair makes over the original context.
local function llama3(who, given)
  local factor, length = required(who, given, "factor"), original_length(who, given)
  local low, high =
    required(who, given, "low_freq_factor"), required(who, given, "high_freq_factor")
  if high < low then
    check.fail(who, "high_freq_factor must be at least low_freq_factor, %s, got %s", low, high)
  end
  local function share(_, frequency)
    local turns = length * frequency / TURN
    return turns >= high and 0 or 1 - ramp(turns, low, high)
  end
  return factor, share, 1
end

local function yarn_scale(given, factor)
  local slope = 0.1 * math.log(math.max(factor, 1))
  local above, below = given.mscale or 0, given.mscale_all_dim or 0
  if above == 0 or below == 0 then -- they count only together
    above, below = 1, 0
  end
  return given.attention_factor or (1 + slope * above) / (1 + slope * below)
end

---The ramp is linear in a pair's number. It runs from the pair that makes beta_fast turns over the
---original context to the one that makes beta_slow.
local function yarn(who, given, base, features)
  local before, after = given.original_max_position_embeddings, given.max_position_embeddings
  local factor = given.factor
    or before and after and after / before
    or required(who, given, "factor")
  local length, fast, slow = original_length(who, given), given.beta_fast, given.beta_slow
  if fast < slow then
    check.fail(who, "beta_fast must be at least beta_slow, %s, got %s", slow, fast)
  elseif base == 1 then
    check.fail(who, "the yarn rule needs a base above 1, got %s", base)
  end
  local first = features / 2 * math.log(length / (fast * TURN), base)
  local last = features / 2 * math.log(length / (slow * TURN), base)
  if given.truncate then
    first, last = math.floor(first), math.ceil(last)
  end
  -- Checkpoints were trained with this limit on `last`, although there are half as many pairs.
  first, last = math.max(first, 0), math.min(last, features - 1)
  local function share(pair)
    return ramp(pair, first, last == first and last + 0.001 or last)
  end
  return factor, share, yarn_scale(given, factor)
end

local RULES = {
  default = { default, {} },
  linear = { linear, { factor = { positive } } },
  llama3 = {
    llama3,
    { factor = { positive }, low_freq_factor = { positive }, high_freq_factor = { positive } },
  },
  yarn = {
    yarn,
    {
      factor = { positive },
      beta_fast = { positive, 32 },
      beta_slow = { positive, 1 },
      truncate = { check.boolean, true },
      attention_factor = { positive },
      mscale = { check.non_negative },
      mscale_all_dim = { check.non_negative },
      finetuned = { check.boolean }, -- early checkpoints have it, and it changes nothing
    },
  },
}

-- ---- Reading ----

local a_rule = check.choice(table.unpack(check.sorted_keys(RULES)))

for name, rule in pairs(RULES) do
  local fields = rule[2]
  fields.rope_type, fields.type = { a_rule, name }, { a_rule }
  fields.rope_theta, fields.partial_rotary_factor = { scaling.a_base }, { a_share }
  fields.max_position_embeddings, fields.original_max_position_embeddings =
    { positive }, { positive }
end

---JSON's null counts as absent, but for `truncate`, which transformers then takes as false.
local function read_fields(who, fields)
  local given, null = {}, internal.json.null
  for key, value in pairs(fields ~= null and check.table(who, "scaling", fields) or {}) do
    if not rawequal(value, null) then
      given[key] = value
    elseif key == "truncate" then
      given[key] = false
    end
  end
  local key = given.rope_type == nil and "type" or "rope_type"
  local name = given[key] == nil and "default" or a_rule(who, key, given[key])
  if given.type ~= nil and given.type ~= name then
    check.fail(
      who,
      'type must agree with rope_type, "%s", got %s',
      name,
      check.describe(given.type)
    )
  end
  local known = RULES[name][2]
  for _, field in ipairs(check.sorted_keys(given)) do
    if not known[field] then
      local format = "the %s rule has no field %s; its fields are %s"
      check.fail(
        who,
        format,
        name,
        check.describe(field),
        table.concat(check.sorted_keys(known), ", ")
      )
    end
  end
  return check.options(who, given, known)
end

---A setting that both the caller's options and the fields can give.
local function agreed(who, name, own, field, value)
  if own and value and own ~= value then
    check.fail(who, "%s is %s, but %s makes it %s", name, own, field, value)
  end
  return own or value
end

---Applies a rule to a head. The result has `base` and `features` only if something has set them.
---@param who string
---@param head_size integer
---@param fields gk.RotaryScaling?
---@param own {base: number?, features: integer?}
---@return gk.ScaledRotary
function scaling.apply(who, head_size, fields, own)
  local given = read_fields(who, fields == nil and {} or fields)
  local part = given.partial_rotary_factor and math.floor(head_size * given.partial_rotary_factor)
  local result = {
    rule = given.rope_type,
    base = agreed(who, "base", own.base, "rope_theta", given.rope_theta),
    features = agreed(who, "features", own.features, "partial_rotary_factor", part),
    frequencies = {},
  }
  local base, features = result.base or DEFAULT_BASE, result.features or head_size
  if features % 2 == 1 or features == 0 or features > head_size then
    local format = "rotary positions turn an even number of a head's %d features, got %d%s"
    check.fail(who, format, head_size, features, part and " from partial_rotary_factor" or "")
  end
  local factor, share, scale = RULES[result.rule][1](who, given, base, features)
  for pair = 0, features // 2 - 1 do
    local frequency = base ^ (-2 * pair / features)
    local interpolated = share(pair, frequency)
    result.frequencies[pair + 1] = frequency * (1 - interpolated + interpolated / factor)
  end
  result.scale = scale
  return result
end

return scaling
