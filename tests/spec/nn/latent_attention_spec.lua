-- gk.nn.LatentAttention. models_spec.lua compares its results with dense ops, in DeepSeek-V3.
local gk = require("gk")
local support = require("support")
local close, noise, refuses = support.close, support.noise, support.refuses
local LatentAttention = gk.nn.LatentAttention

local YARN = { rope_type = "yarn", factor = 4, original_max_position_embeddings = 8 }

local function new(q_rank, dtype)
  local options = { q_rank = q_rank, kv_rank = 5, head_size = 7, rotary_size = 4, value_size = 2 }
  options.rotary = { interleaved = q_rank ~= nil, scaling = YARN }
  options.bias, options.dtype = true, dtype
  return LatentAttention(6, 3, options)
end

support.on_each_device("gk.nn.LatentAttention", function()
  before_each(function()
    math.randomseed(5)
    gk.seed(5)
  end)

  it("has a query latent only if asked", function()
    local function weights(layer)
      local shapes = {}
      for _, p in ipairs(layer:parameters()) do
        shapes[#shapes + 1] = p.name:find("weight$")
          and p.name:match("^[^.]*") .. " " .. table.concat(p.value:shape(), "x")
      end
      return table.concat(shapes, ", ")
    end
    local rest = "kv_norm 5, kv_up 15x5, out 6x6"
    assert.equal("qkv 13x6, q_norm 4, q_up 21x4, " .. rest, weights(new(4)))
    assert.equal("qkv 9x6, q_up 21x6, " .. rest, weights(new(nil)))
  end)

  for _, q_rank in ipairs({ 4, false }) do
    local title = q_rank and " with a query latent" or " without one"

    it("has the gradients of finite differences" .. title, function()
      local layout, call = gk.layout.causal({ rows = 4 }), { positions = { 0, 3, 4, 9 } }
      assert.is_true(gk.gradcheck(new(q_rank or nil), noise({ 2, 4, 6 }), layout, call))
    end)

    it("decodes to what forward gives" .. title, function()
      for _, dtype in ipairs({ "f32", "bf16" }) do
        local layer, x = new(q_rank or nil, dtype), noise({ 2, 9, 6 }, dtype)
        local layout, cache = gk.layout.window({ rows = 9, left = 3, right = 0 }), layer:cache(2, 9)
        local parts = {}
        for i, part in ipairs(x:split({ 5, 1, 3 }, 2)) do
          parts[i] = layer:decode(part, layout, cache)
        end
        close(gk.cat(parts, 2), layer(x, layout), support.TOLERANCE[dtype])
      end
    end)
  end

  it("takes a whole float for a size, and true for rotary, as Attention does", function()
    local options = { kv_rank = 5, head_size = 24 / 3, rotary_size = 4, rotary = true }
    assert.matches("head_size = 8, .*rotary = true", LatentAttention(6, 3, options):settings())
  end)

  it("names a wrong size", function()
    local function refuses_options(text, options)
      refuses(text, LatentAttention, 6, 3, options)
    end
    refuses_options("rotary_size must be less than head_size, 64, got 64", { head_size = 64 })
    refuses_options("head_size must be an integer from 1 to 256, got 257", { head_size = 257 })
    refuses_options("an even number of a head's 3 features", { rotary_size = 3 })
    refuses("x must have shape [batch, length, 6], got [2, 6]", new(4), gk.ones({ 2, 6 }))
  end)
end)
