-- Which part of which of a model's tensors each tensor of a checkpoint is. Loading reads into those
-- parts, and saving writes them out.
local gk, internal = ...
local sharded = internal.load("sharded")

local mapping = {}

mapping.EMBEDDING, mapping.HEAD = "model.embed_tokens.weight", "lm_head.weight"

---One tensor of a checkpoint.
---@class gk.Piece
---@field name string in the checkpoint
---@field shape integer[] there
---@field layer gk.Module
---@field key string the parameter or buffer of that layer, of which the piece is a part
---@field expert integer? it is a part of this expert alone, counted from 1 over all ranks
---@field first integer? it is `rows` rows from here on
---@field rows integer?
---@field arrange (fun(t: gk.Tensor): gk.Tensor)? views experts with their elements in stored order
---@field is_router boolean? rounding it would send some tokens to other experts
---@field format gk.Format? in which it is stored, once that is known
---@field scale_type string? the dtype of its stored scales
---@field adapter gk.LoRA? in a save, it is merged with this

---@alias gk.PieceVisitor fun(piece: gk.Piece)

---Works out the piece's shape, which counts the experts of all ranks.
---@param visit gk.PieceVisitor
local function add(visit, piece)
  local t = piece.layer[piece.key]
  if not t then
    return
  end
  local shape = sharded.whole_shape(t)
  if piece.expert then
    table.remove(shape, 1)
  end
  shape[1] = piece.rows or shape[1]
  if piece.arrange and #shape == 3 then
    shape[2], shape[3] = shape[3], shape[2]
  end
  piece.shape = shape
  visit(piece)
end

---What this rank has of a piece.
---@param piece gk.Piece
---@param t gk.Tensor the piece's parameter, or a tensor that stands for it
---@param total integer? the experts of all ranks, if they divide that parameter
---@return gk.Tensor? view nil if the piece is of another rank's expert
---@return integer skipped the piece's rows before the view's
function mapping.view(piece, t, total)
  local before = total and gk.dist.share(total) - 1 or 0
  if piece.expert then
    local own = piece.expert - before
    if own < 1 or own > t:size(1) then
      return nil, 0
    end
    t, before = t[own], 0
  end
  t = piece.rows and t:narrow(1, piece.first, piece.rows) or t
  return piece.arrange and piece.arrange(t) or t, before
end

-- ---- Layers ----

local function whole(visit, name, layer, key)
  add(visit, { name = name, layer = layer, key = key })
end

---A norm's weight, or a Linear's weight and bias.
local function weights(visit, name, layer)
  if layer then
    whole(visit, name .. ".weight", layer, "weight")
    whole(visit, name .. ".bias", layer, "bias")
  end
end

---A Linear that is several of the checkpoint's, one below the other.
---@param parts {[1]: string, [2]: integer}[] their names and rows
local function stacked(visit, prefix, linear, parts)
  local first = 1
  for _, part in ipairs(parts) do
    for _, key in ipairs(part[2] > 0 and { "weight", "bias" } or {}) do
      local name = prefix .. part[1] .. "." .. key
      add(visit, { name = name, layer = linear, key = key, first = first, rows = part[2] })
    end
    first = first + part[2]
  end
end

---@param layer gk.Attention
local function attention(visit, prefix, layer)
  local queries, keys = layer.heads * layer.head_size, layer.kv_heads * layer.head_size
  local parts = { { "q_proj", queries }, { "k_proj", keys }, { "v_proj", keys } }
  stacked(visit, prefix, layer.qkv, parts)
  weights(visit, prefix .. "q_norm", layer.q_norm)
  weights(visit, prefix .. "k_norm", layer.k_norm)
  weights(visit, prefix .. "o_proj", layer.out)
  whole(visit, prefix .. "sinks", layer, "sinks")
end

---@param layer gk.LatentAttention
local function latent_attention(visit, prefix, layer)
  stacked(visit, prefix, layer.qkv, {
    { "q_a_proj", layer.q_rank or 0 },
    { "kv_a_proj_with_mqa", layer.kv_rank + layer.rotary_size },
  })
  weights(visit, prefix .. "q_a_layernorm", layer.q_norm)
  weights(visit, prefix .. (layer.q_rank and "q_b_proj" or "q_proj"), layer.q_up)
  weights(visit, prefix .. "kv_a_layernorm", layer.kv_norm)
  weights(visit, prefix .. "kv_b_proj", layer.kv_up)
  weights(visit, prefix .. "o_proj", layer.out)
end

local function swiglu(visit, prefix, layer)
  local hidden = layer.down.weight:size(2)
  stacked(visit, prefix, layer.up, { { "gate_proj", hidden }, { "up_proj", hidden } })
  weights(visit, prefix .. "down_proj", layer.down)
end

---[E, 2H, D] as [E, D, H, 2], or [E, 2H] as [E, H, 2]
---@param t gk.Tensor
---@return gk.Tensor
function mapping.interleaved(t)
  local shape = t:shape()
  table.insert(shape, 2, 2)
  shape[3] = shape[3] // 2
  return t:reshape(shape):transpose(2, #shape)
end

local function transposed(t)
  return t:transpose(2, 3)
end

local function each_expert(visit, prefix, layer, names)
  local hidden = layer.down:size(3)
  for expert = 1, layer.router:size(1) do
    for i, name in ipairs(names) do
      local piece = { layer = layer, key = "down", expert = expert }
      piece.name = ("%sexperts.%d.%s.weight"):format(prefix, expert - 1, name)
      if i < 3 then
        piece.key, piece.first, piece.rows = "up", (i - 1) * hidden + 1, hidden
      end
      add(visit, piece)
    end
  end
end

local function fused_experts(visit, prefix, layer, naming)
  local function piece(name, key, arrange)
    arrange = naming.is_interleaved and arrange or nil
    add(visit, { name = prefix .. name, layer = layer, key = key, arrange = arrange })
  end
  piece(naming.up, "up", mapping.interleaved)
  piece(naming.up .. "_bias", "up_bias", mapping.interleaved)
  piece(naming.down, "down", transposed)
  piece(naming.down .. "_bias", "down_bias")
end

local ROUTER = { { "weight", "router" }, { "bias", "router_bias" } }

---Visits the pieces of an expert layer.
---@param visit gk.PieceVisitor
---@param layer_name string such as "model.layers.1"
---@param layer gk.MoE
---@param naming gk.ExpertNaming
function mapping.experts(visit, layer_name, layer, naming)
  local prefix = ("%s.%s."):format(layer_name, naming.block)
  local router = prefix .. naming.router .. "."
  for _, pair in ipairs(ROUTER) do
    add(visit, { name = router .. pair[1], layer = layer, key = pair[2], is_router = true })
  end
  whole(visit, router .. "e_score_correction_bias", layer, "choice_bias")
  if naming.each then
    each_expert(visit, prefix, layer, naming.each)
  else
    fused_experts(visit, prefix, layer, naming)
  end
  if layer.shared then
    swiglu(visit, prefix .. "shared_experts.", layer.shared)
  end
end

---Visits the pieces of a model as build.lua makes it, the head last.
---@param visit gk.PieceVisitor
---@param model gk.Model
---@param naming_of fun(layer_name: string): gk.ExpertNaming
function mapping.decoder(visit, model, naming_of)
  whole(visit, mapping.EMBEDDING, model.embed, "weight")
  for i, block in ipairs(model.blocks) do
    local name = "model.layers." .. i - 1
    local map_attention = block.attention.kv_rank and latent_attention or attention
    weights(visit, name .. ".input_layernorm", block.attention_norm)
    map_attention(visit, name .. ".self_attn.", block.attention)
    weights(visit, name .. ".post_attention_layernorm", block.mlp_norm)
    if block.mlp.router then
      mapping.experts(visit, name, block.mlp, naming_of(name))
    else
      swiglu(visit, name .. ".mlp.", block.mlp)
    end
  end
  weights(visit, "model.norm", model.norm)
  whole(visit, mapping.HEAD, model.head, "weight")
end

---The number of elements in a shape.
---@param shape integer[]
---@return integer
function mapping.elements(shape)
  local count = 1
  for _, size in ipairs(shape) do
    count = count * size
  end
  return count
end

mapping.BYTES = { f16 = 2, bf16 = 2, f32 = 4, f64 = 8, fp8 = 1, mxfp4 = 0.5 }

return mapping
