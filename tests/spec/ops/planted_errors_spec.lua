-- The specs of the ops must fail if any result or any one gradient is 3% too large, in any dtype.
local plant = require("support.plant")
local support = require("support")

local FACTOR = 1.03

-- `ops` has the names of the ops with no gradient, with one, with two and so on.
local function family(spec, ops, ...)
  local gradients = {}
  for count, names in pairs(ops) do
    for name in names:gmatch("%S+") do
      gradients[name] = count
    end
  end
  return { spec = ("tests/spec/%s_spec.lua"):format(spec), ops = gradients, tests = { ... } }
end

local function sparse(names)
  return (names:gsub("%S+", "sparse.%0"))
end

local UNARY = "neg abs exp log sqrt rsqrt tanh sin cos relu sigmoid silu gelu"
local BINARY = "add sub mul div pow mod maximum minimum"

local FAMILIES = {
  family("ops/attention", { [4] = "attention" }, "head size 64", "head size 24, with a bias"),
  family("ops/attention_options", { [6] = "attention" }, "with every option, in"),
  family("ops/selected_attention", { [3] = "selected_attention" }, "in blocks of 32"),
  family("ops/paged_attention", { [0] = "paged_attention" }, "at the edges of tiles"),
  family("ops/merge_attention", { [2] = "merge_attention" }, "follows its definition"),
  family("ops/gmm", { [3] = "gmm" }, " bias: "),
  family("ops/group_gemm", { [3] = "group_gemm" }, ", bias "),
  family("ops/moe", { [4] = "moe" }, "softmax: "),
  family("ops/experts", { [6] = "experts" }, "definition: up down clamp, "),
  family("ops/gemv", { [0] = "fused_linear" }, "definition with any options"),
  family("ops/quantized_products", { "gmm" }, "is followed by any activation"),
  family("ops/matmul", { [3] = "matmul" }, "follows the definition"),
  family("ops/sparse_matmul", { [2] = "sparse.matmul" }, "sd>d NN"),
  family("ops/sparse_rows", {
    sparse("softmax row_sum row_max"),
    sparse("row_add row_sub broadcast_add broadcast_sub"),
  }, "matches the dense", "match the dense", "matches dense"),
  family("ops/sparse_elementwise", {
    [0] = "sparse.idiv", -- its gradients are 0
    sparse(UNARY),
    sparse(BINARY .. " where"),
  }, "matches the dense op"),
  family("ops/sparse_gather", { sparse("gather scatter") }, "matches its definition"),
  family("ops/group_norm", { [3] = "group_norm" }, "all nine pairs"),
  family("ops/gather_lse", { "gather_lse" }, "takes 16-bit values"),
  family("ops/rowwise", {
    "softmax log_softmax logsumexp cross_entropy",
    "rms_norm",
    "layer_norm",
  }, "matches its definition", "has a logarithm"),
  family(
    "ops/elementwise",
    { [0] = "idiv", UNARY, BINARY .. " where" },
    "compute each function",
    "by a mask"
  ),
  family("ops/reduce", { "sum mean max min" }, "agree with plain Lua", "have gradients"),
  family(
    "ops/indexing",
    { "cat gather index_select embedding topk" },
    "joins views",
    "adds the gradients of repeats",
    "selects slices",
    "sums the gradient",
    "agrees with a stable sort"
  ),
  family("ops/rotary", { "rotary" }, "follows its definition"),
  family(
    "ops/routing",
    { "route balance_loss swiglu dispatch", "combine" },
    "matches a reference",
    "match a reference"
  ),
  family("ops/groups", { "group ungroup" }, "rows of any width", "each other's backward"),
  family("nn/optim", { [0] = "optim.AdamW optim.SGD" }, "follows its definition"),
}

support.on_each_device("a planted error #planted", function(device)
  for _, each in ipairs(FAMILIES) do
    it("of 3% fails " .. each.spec, function()
      local survivors = plant.survivors(each, device, FACTOR)
      assert(#survivors == 0, "no test notices " .. table.concat(survivors, ", "))
    end)
  end

  it("survives within its dtype's bounds, or where no test compares the result", function()
    local rotary = family("ops/rotary", { [0] = "rotary" }, "follows its definition")
    assert.same({ "rotary forward bf16" }, plant.survivors(rotary, device, 1.002))
    rotary.tests = { "takes empty tensors" }
    assert.equal(#support.FLOAT_TYPES, #plant.survivors(rotary, device, FACTOR))
  end)
end)
