-- Draws the pictures of docs/layouts.md. Run it from the project's root: gk docs/layouts/draw.lua
local L = require("gk").layout

local function shaped(options)
  options.rows, options.block = 64, options.block or 8
  return options
end

local function scores_near_the_diagonal()
  local scores = {}
  for row = 1, 8 do
    scores[row] = {}
    for col = 1, 8 do
      scores[row][col] = (row * 5 + col * col * 3) % 7 - math.abs(row - col)
    end
  end
  return scores
end

local causal = L.causal(shaped({}))
local documents = L.documents(shaped({ lengths = { 26, 14, 24 } }))
local window = L.window(shaped({ left = 12, right = 4 }))

local PICTURES = {
  bigbird = L.bigbird(shaped({ block = 4, global = 1, random = 2, seed = 1 })),
  block_diagonal = L.block_diagonal(shaped({ size = 16 })),
  causal = causal,
  causal_documents = causal & documents,
  dilated = L.dilated(shaped({ left = 4, right = 4, dilation = 4 })),
  documents = documents,
  heads = L.stack({ causal, window, causal - window }),
  longformer = L.longformer(shaped({ radius = 5, global = { 1, 2, 40 } })),
  prefix = L.prefix(shaped({ length = 20 })),
  random = L.random(shaped({ density = 0.3, seed = 1 })),
  sink_window = L.sink_window(shaped({ sinks = 4, left = 14 })),
  strided = L.strided(shaped({ stride = 8 })),
  topk = L.topk(scores_near_the_diagonal(), { block = 8, k = 3, per = "row" }),
  valid_lengths = L.valid_lengths(shaped({ lengths = { 44 } })),
  window = window,
}

for name, layout in pairs(PICTURES) do
  layout:save_svg(("docs/layouts/%s.svg"):format(name), { size = 128 })
end
