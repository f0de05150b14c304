local gk = require("gk")
local support = require("support")

local refuses = support.refuses

local with = support.merged

-- Each frequency is compared with its own size, since they span many orders of magnitude.
local function gives(want, want_scale, ...)
  local frequencies, scale = gk.rotary_frequencies(...)
  assert.same({ { #want }, "f64" }, { frequencies:shape(), frequencies:dtype() })
  for i, got in ipairs(frequencies:totable()) do
    assert.near(want[i], got, 2e-6 * want[i])
  end
  assert.near(want_scale, scale, 1e-12)
end

local function same(head_size, fields, other, options)
  local frequencies, scale = gk.rotary_frequencies(head_size, fields)
  gives(frequencies:totable(), scale, head_size, other, options)
end

local LLAMA3 = {
  rope_type = "llama3",
  rope_theta = 500000,
  factor = 8,
  low_freq_factor = 1,
  high_freq_factor = 4,
  original_max_position_embeddings = 8192,
}
local YARN = { rope_type = "yarn", factor = 4, original_max_position_embeddings = 32768 }

support.on_each_device("rotary_frequencies", function()
  it("gives gk.rotary's own by default, and divides them all under the linear rule", function()
    gives({ 1, 0.1, 0.01, 0.001 }, 1, 8)
    gives({ 0.25, 0.025 }, 1, 4, { type = "linear", factor = 4 }, { base = 100 })
    local x, options = support.noise({ 3, 16 }), { offset = 1 << 24 }
    local frequencies = gk.rotary_frequencies(16, { rope_theta = 500 })
    support.close(
      gk.rotary(x, with(options, { frequencies = frequencies })),
      gk.rotary(x, with(options, { base = 500 }))
    )
  end)

  it("puts them on the device that is asked for", function()
    assert.equal(gk.zeros({}):device(), gk.rotary_frequencies(4):device())
    assert.equal("cpu", gk.rotary_frequencies(4, nil, { device = "cpu" }):device())
  end)
end)

-- The numbers are what transformers 5.27 computes, in f32.
describe("rotary_frequencies", function()
  before_each(function()
    gk.set_device("cpu")
  end)

  it("follows the Llama 3 rule", function()
    local want =
      { 1, 0.1939228, 0.03760603, 0.007292665, 5.24846e-4, 3.428102e-5, 6.64787e-6, 1.289173e-6 }
    gives(want, 1, 16, LLAMA3)
    want[5] = 500000 ^ -0.5 / 8 -- with no room for a blend
    gives(want, 1, 16, with(LLAMA3, { low_freq_factor = 4 }))
  end)

  it("follows YaRN, with and without truncation", function()
    local qwen =
      { 1, 0.1778279, 0.03162278, 0.00421756, 5e-4, 4.445699e-5, 7.905694e-6, 1.405853e-6 }
    gives(qwen, 1.138629436111989, 16, YARN, { base = 1e6 })
    local gpt_oss =
      { 1, 0.225418, 0.05081327, 0.006794959, 4.564839e-4, 1.818834e-5, 4.099978e-6, 9.24209e-7 }
    local fields = { factor = 32, original_max_position_embeddings = 4096, rope_theta = 150000 }
    gives(gpt_oss, 1.3465735902799727, 16, with(with(YARN, fields), { truncate = false }))
    gives(gpt_oss, 1.3465735902799727, 16, with(with(YARN, fields), { truncate = gk.json.null }))
  end)

  it("follows YaRN on a part of the head, with its own betas and mscales", function()
    gives({ 1, 0.1189543, 0.00559017, 0.001182177 }, 1.053118360780668, 16, {
      rope_type = "yarn",
      rope_theta = 500,
      partial_rotary_factor = 0.5,
      factor = 8,
      original_max_position_embeddings = 64,
      beta_fast = 4,
      beta_slow = 0.5,
      mscale = 1,
      mscale_all_dim = 0.707,
    })
  end)

  it("follows YaRN where its ramp passes the last pair, or has no length", function()
    local fields = with(YARN, { factor = 8, original_max_position_embeddings = 8192 })
    local long = with(fields, { rope_theta = 10, beta_fast = 400, beta_slow = 0.5 })
    gives({ 1, 0.5623413, 0.3162278, 0.1467081 }, 1.2079441541679836, 8, long)
    local short = with(fields, { original_max_position_embeddings = 6 })
    gives({ 1, 0.0125, 0.00125, 0.000125 }, 1.2079441541679836, 8, short)
  end)

  it("takes YaRN's scale from attention_factor, from both mscales, or from the factor", function()
    local function scale(fields)
      return (select(2, gk.rotary_frequencies(8, with(YARN, fields))))
    end
    assert.equal(0.9, scale({ attention_factor = 0.9, mscale = 2, mscale_all_dim = 1 }))
    assert.equal(1, scale({ mscale = 0.7, mscale_all_dim = 0.7 }))
    assert.equal(scale({}), scale({ mscale = 0.7 }))
    assert.equal(scale({}), scale({ mscale = 0, mscale_all_dim = 0.7 }))
    assert.equal(1, scale({ factor = 0.5 }))
  end)

  it("takes the fields in each form that checkpoints have", function()
    local null = gk.json.null
    same(16, nil, null)
    same(
      16,
      YARN,
      with(YARN, { rope_type = null, type = "yarn", finetuned = true, beta_fast = null })
    )
    same(16, YARN, with(YARN, { factor = null, max_position_embeddings = 131072 }))
    same(16, YARN, with(YARN, { max_position_embeddings = 40960 }))
    same(16, YARN, { rope_type = "yarn", factor = 4, max_position_embeddings = 32768 })
    same(16, LLAMA3, with(LLAMA3, { rope_theta = null }), { base = 500000 })
    same(16, with(YARN, { partial_rotary_factor = 0.4 }), YARN, { features = 6 })
  end)

  it("refuses by name what it does not know, lacks, or is told twice", function()
    for message, fields in pairs({
      ['rope_type must be one of default, linear, llama3, yarn, got "dynamic"'] = {
        rope_type = "dynamic",
      },
      [': type must be one of default, linear, llama3, yarn, got "su"'] = { type = "su" },
      ['type must agree with rope_type, "yarn", got "linear"'] = with(YARN, { type = "linear" }),
      ['the yarn rule has no field "llama_4_scaling_beta"'] = with(
        YARN,
        { llama_4_scaling_beta = 0.1 }
      ),
      ['the default rule has no field "factor"'] = { factor = 2 },
      ["the linear rule needs factor"] = { rope_type = "linear" },
      ["the yarn rule needs factor"] = { rope_type = "yarn", max_position_embeddings = 64 },
      ["the yarn rule needs original_max_position_embeddings"] = { rope_type = "yarn", factor = 2 },
      ["the llama3 rule needs low_freq_factor"] = with(LLAMA3, { low_freq_factor = gk.json.null }),
      ["factor must be a finite number above 0, got 0"] = with(YARN, { factor = 0 }),
      ["high_freq_factor must be at least low_freq_factor, 5, got 4"] = with(
        LLAMA3,
        { low_freq_factor = 5 }
      ),
      ["beta_fast must be at least beta_slow, 40, got 32"] = with(YARN, { beta_slow = 40 }),
      ["the yarn rule needs a base above 1, got 1"] = with(YARN, { rope_theta = 1 }),
      ["head's 8 features, got 3 from partial_rotary_factor"] = { partial_rotary_factor = 0.4 },
      ["head's 8 features, got 0 from partial_rotary_factor"] = { partial_rotary_factor = 0.1 },
      ['scaling must be a table, got "yarn"'] = "yarn",
    }) do
      refuses(message, gk.rotary_frequencies, 8, fields)
    end
    local make, half = gk.rotary_frequencies, { partial_rotary_factor = 0.5 }
    refuses("base is 100, but rope_theta makes it 500000", make, 8, LLAMA3, { base = 100 })
    refuses("features is 2, but partial_rotary_factor makes it 4", make, 8, half, { features = 2 })
    refuses("head_size must be an integer of at least 1, got 0", make, 0)
  end)
end)
