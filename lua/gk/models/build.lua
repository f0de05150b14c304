-- From a configuration to layers. Their weights have no values and take no memory, as under
-- gk.nn.skip_init, so whatever is wrong with the configuration shows before any is read.
local gk, internal = ...
local Block = internal.load("models/block")
local Decoder = internal.load("models/decoder")
local scaling = internal.load("rotary/scaling")

local nn = gk.nn

local build = {}

local MOST_HEAD_SIZE, MOST_LAYERS = 256, 10000

---@param options table
---@param placement gk.ModelOptions
local function placed(options, placement)
  options.dtype, options.device = placement.dtype, placement.device
  return options
end

---If a share of the head is an odd number of features, transformers turns one more, at frequencies
---that still follow from the odd number. Under YaRN it fails.
local function round_up_to_pairs(rotary, head_size)
  local rope = rotary.scaling
  local share, base = rope.partial_rotary_factor, rope.rope_theta
  local odd = type(share) == "number" and type(base) == "number" and math.floor(head_size * share)
  if odd and odd % 2 == 1 and (rope.rope_type or rope.type) ~= "yarn" then
    rotary.features, rope.partial_rotary_factor = odd + 1, nil
    rope.rope_theta = base ^ ((odd + 1) / odd)
  end
end

---@param c gk.ModelConfig
local function new_attention(c, placement)
  local options, heads = c.architecture.attention(c), c.num_attention_heads
  if not c.architecture.is_latent then
    options.kv_heads = c.num_key_value_heads or heads
    options.head_size = c.head_dim or c.hidden_size // heads
    if heads % options.kv_heads ~= 0 then
      local format = "num_key_value_heads must divide num_attention_heads, %d, got %d"
      c:fail(format, heads, options.kv_heads)
    end
  end
  local largest = math.max(options.head_size, options.value_size or 0)
  if largest > MOST_HEAD_SIZE then
    c:fail("a head may have up to %d features (head_dim), got %d", MOST_HEAD_SIZE, largest)
  end
  local rotary = options.rotary or {}
  options.rotary, rotary.scaling = rotary, c:rope()
  round_up_to_pairs(rotary, options.head_size)
  local who = ("%s: %s: rope_parameters or rope_scaling"):format(c.who, c.path)
  scaling.apply(who, options.rotary_size or options.head_size, rotary.scaling, rotary)
  local class = c.architecture.is_latent and nn.LatentAttention or nn.Attention
  return class(c.hidden_size, heads, placed(options, placement))
end

local function new_experts(c, width, hidden, count, placement)
  local options = placed(c.architecture.experts.options(c, hidden), placement)
  options.top_k, options.parallel = c.num_experts_per_tok, placement.parallel
  options.balance = placement.balance
  if options.top_k > count then
    c:fail("num_experts_per_tok is %d, but there are %d experts", options.top_k, count)
  elseif count % (options.expert_groups or 1) ~= 0 then
    c:fail("n_group must divide the %d experts, got %d", count, options.expert_groups)
  elseif (options.top_groups or 1) > (options.expert_groups or 1) then
    c:fail("topk_group must be at most n_group, %d, got %d", c.n_group, c.topk_group)
  elseif options.top_groups and options.top_k > count // c.n_group * c.topk_group then
    local format = "num_experts_per_tok is %d, but topk_group = %d leaves %d experts"
    c:fail(format, options.top_k, c.topk_group, count // c.n_group * c.topk_group)
  end
  return nn.MoE(width, hidden, count, options)
end

---@param c gk.ModelConfig
local function new_mlp(c, layer, settings, placement)
  local experts = c.architecture.experts
  if experts and not (experts.is_dense and experts.is_dense(c, layer)) then
    return new_experts(c, c.hidden_size, c[experts.hidden], c.num_experts, placement)
  end
  local options = placed({ bias = settings.mlp_bias or false }, placement)
  return nn.SwiGLU(c.hidden_size, c.intermediate_size, options)
end

---In transformers, a window that an architecture does not know of changes only its generating.
---@param c gk.ModelConfig
local function window_of(c, layer)
  local own = c.architecture.window
  local window, slides = own and own(c, layer), c:is_listed_sliding(layer)
  local unknown = not own and c.fields.use_sliding_window ~= false and c.sliding_window
  if slides ~= nil and slides ~= (window ~= nil) then
    local format = "layer_types[%d] is %s, but the other fields give that layer %s window"
    c:fail(format, layer + 1, c.layer_types[layer + 1], window and "a" or "no")
  elseif unknown and unknown < c.max_position_embeddings then
    c:fail("a %s model cannot have a sliding_window, got %d", c.fields.model_type, unknown)
  end
  return window or false
end

---Fields that change what any model of transformers computes.
local function refuse_general_fields(c)
  local per_layer = c.fields.per_layer_config
  if c.fields.is_causal == false then
    c:fail("is_causal must be true, got false")
  elseif type(per_layer) == "table" and next(per_layer) then
    c:fail("per_layer_config is not supported")
  elseif c.num_hidden_layers > MOST_LAYERS then
    c:fail("num_hidden_layers must be at most %d, got %d", MOST_LAYERS, c.num_hidden_layers)
  end
end

---@param c gk.ModelConfig
local function new_decoder(c, placement)
  refuse_general_fields(c)
  local settings = c.architecture.decoder and c.architecture.decoder(c) or {}
  local width, vocabulary, pad = c.hidden_size, c.vocab_size, c.pad_token_id
  local function new_norm()
    return nn.RMSNorm(width, placed({ eps = c.rms_norm_eps }, placement))
  end
  local blocks, windows = {}, {}
  for i = 1, c.num_hidden_layers do
    windows[i] = window_of(c, i - 1)
    blocks[i] = Block({
      attention_norm = new_norm(),
      attention = new_attention(c, placement),
      mlp_norm = new_norm(),
      mlp = new_mlp(c, i - 1, settings, placement),
      residual_scale = settings.residual_scale or 1,
      jitter = settings.jitter or 0,
    })
  end
  return Decoder({
    embed = nn.Embedding(vocabulary, width, placed({}, placement)),
    blocks = blocks,
    norm = new_norm(),
    head = nn.Linear(width, vocabulary, placed({ bias = false }, placement)),
    windows = windows,
    embedding_scale = settings.embedding_scale or 1,
    logit_scale = settings.logit_scale or 1,
    pad_token = pad and (pad < 0 and pad + vocabulary or pad),
    attention_dropout = c.attention_dropout,
    vocabulary = vocabulary,
    max_length = c.max_position_embeddings,
    stop_tokens = c:stop_tokens(),
    config = c.fields,
    _folder = c.folder,
    _parallel = placement.parallel,
  })
end

---A whole model, whose head is not tied yet.
---@param c gk.ModelConfig
---@param placement gk.ModelOptions
---@return gk.Model
function build.decoder(c, placement)
  return nn.skip_init(new_decoder, c, placement)
end

---One expert layer, in sizes that need not be the configuration's.
---@param c gk.ModelConfig
---@param width integer
---@param hidden integer
---@param count integer
---@param placement gk.MoELoadOptions
---@return gk.MoE
function build.experts(c, width, hidden, count, placement)
  return nn.skip_init(new_experts, c, width, hidden, count, placement)
end

return build
