-- Choosing the next token from logits. Each sequence has random numbers of its own, which follow
-- from the seed and its prompt, so its neighbours in a batch change nothing.
local gk = ...

local sampling = {}

local GOLDEN = 0x9E3779B97F4A7C15
local LEAST_TEMPERATURE = 1e-30 -- whose inverse f32 still holds

---SplitMix64's output function.
local function mix(z)
  z = (z ~ z >> 30) * 0xBF58476D1CE4E5B9
  z = (z ~ z >> 27) * 0x94D049BB133111EB
  return z ~ z >> 31
end

---For each prompt, a function that gives its next number in (0, 1]. Equal prompts get different
---numbers.
---@param seed integer
---@param prompts integer[][]
---@return (fun(): number)[]
function sampling.generators(seed, prompts)
  local generators, repeats = {}, {}
  for i, prompt in ipairs(prompts) do
    local state = mix(seed + GOLDEN)
    for _, id in ipairs(prompt) do
      state = mix(state + GOLDEN + id)
    end
    repeats[state] = (repeats[state] or 0) + 1
    state = mix(state + repeats[state])
    generators[i] = function()
      state = state + GOLDEN
      return ((mix(state) >> 40) + 1) / (1 << 24)
    end
  end
  return generators
end

---@param options gk.GenerateOptions
---@return boolean
function sampling.is_greedy(options)
  return options.temperature < LEAST_TEMPERATURE
end

---The temperature comes first, then top-k, then top-p. The draw inverts the cumulative weights.
local function draw(logits, options, uniforms)
  local scores, ids = logits:to("f32"), nil
  local count = math.min(options.top_k > 0 and options.top_k or math.huge, scores:size(2))
  if count < scores:size(2) or options.top_p < 1 then
    scores, ids = scores:topk(count)
  end
  local weights = ((scores - scores:max(2):unsqueeze(2)) * (1 / options.temperature)):softmax()
  local sums = weights:cumsum(2)
  local total = sums:narrow(2, count, 1)
  if options.top_p < 1 then -- the sum up to the first token that reaches top_p
    total = sums:gather(2, gk.lt(sums, total * options.top_p):sum(2):unsqueeze(2))
  end
  local drawn = gk.tensor(uniforms, { device = scores:device() }):unsqueeze(2) * total
  local places = gk.lt(sums, drawn):sum(2):unsqueeze(2)
  return (ids and ids:gather(2, places) or places):squeeze(2)
end

---@param logits gk.Tensor [batch, vocabulary]
---@param options gk.GenerateOptions
---@param uniforms number[] one for each row
---@return integer[] ids with -1 for a row that has a NaN, or no finite maximum
function sampling.choose(logits, options, uniforms)
  local ids = sampling.is_greedy(options) and logits:argmax(2) or draw(logits, options, uniforms)
  return gk.where(logits:max(2):isfinite(), ids, -1):totable()
end

return sampling
