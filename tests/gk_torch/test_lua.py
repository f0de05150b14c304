"""Users' own Lua: values, layouts, ops and layers."""

import copy
import random

import gk_torch
import numpy
import pytest
import torch
import torch.nn.functional as F
from cases import assert_near, results_and_gradients
from gk_torch import lua

MLP = "gk.nn.Sequential(gk.nn.Linear(..., 16), gk.gelu, gk.nn.Linear(16, 4, {bias = false}))"
COUNTER = """
local Counter = gk.nn.Module:extend("Counter")
function Counter:init()
  self.first = gk.nn.Linear(4, 4)
  self.second = gk.nn.Linear(4, 4)
  self.second.weight = self.first.weight
  self.second:freeze("bias")
  self:add_buffer("written", gk.zeros({}))
  self:add_buffer("assigned", gk.zeros({}, { dtype = "i64" }), { persistent = false })
end
function Counter:forward(x)
  self.written:add_(1)
  self.assigned = self.assigned + 2
  local h, first = self.first:forward(x)
  local y, second = self.second:forward(h)
  return y, { first, second }
end
function Counter:backward(ctx, dy)
  return self.first:backward(ctx[1], self.second:backward(ctx[2], dy))
end
return Counter()
"""


def random_value(draw, depth):
    kind = draw.randrange(6 if depth else 4)
    if kind == 4:
        return [random_value(draw, depth - 1) for _ in range(draw.randrange(4))]
    if kind == 5:
        return {f"{i}é": random_value(draw, depth - 1) for i in range(draw.randrange(1, 4))}
    return [draw.random() < 0.5, draw.getrandbits(63), draw.random(), '%s\0"]]\n'][kind]


def test_values_make_the_round_trip():
    draw = random.Random(0)
    for value in [random_value(draw, 4) for _ in range(200)]:
        assert lua("...", value) == value


@pytest.mark.parametrize("dtype", gk_torch.interpreter.DTYPES.values(), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)], ids=str)
def test_tensors_make_the_round_trip(device, dtype, shape):
    x = (torch.rand(shape, device=device) * 3).to(dtype).t()
    y = lua("...", x)
    assert y.dtype == dtype and y.device == x.device and torch.equal(x, y)


def test_a_view_that_is_negated_by_a_flag_keeps_its_sign(device):
    z = torch.tensor([1j, -2j], device=device, requires_grad=True)
    x = z.conj().imag
    assert x.is_neg()
    y = gk_torch.Op("gk.mul")(x, x.detach().abs())
    assert y.tolist() == [-1, 4]
    square = gk_torch.Op("gk.mul")(x, x)
    assert torch.autograd.grad(square.sum(), x)[0].tolist() == [-2, 4]


def test_wrong_sources_and_values_are_named():
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        lua("...", endless)
    with pytest.raises(gk_torch.Error, match="^lua:2: it broke") as caught:
        lua("local function f()\nerror('it broke') end f()")
    assert "lua:2: in local 'f'" in caught.value.lua_traceback
    with pytest.raises(TypeError, match="must give a layout, got 3"):
        gk_torch.layout("1 + 2")
    with pytest.raises(gk_torch.Error, match="must be an op or a layer, got nil"):
        gk_torch.Op("gk.absent")
    with pytest.raises(gk_torch.Error, match="needs gk_torch.Module"):
        gk_torch.Op("gk.nn.Linear(2, 2)")
    with pytest.raises(gk_torch.Error, match="must give a layer"):
        gk_torch.Module("gk.relu")
    with pytest.raises(gk_torch.Error, match="PyTorch has no dtype for a fp8 result"):
        lua("gk.quantize(gk.ones{32, 32}, 'fp8')")
    assert lua("false") is False


def test_a_source_makes_tensors_on_its_device_and_a_gpu_must_be_named(cuda):
    assert lua("gk.ones{2}", device=cuda).is_cuda and lua("gk.ones{2}").is_cpu
    refusal = pytest.raises(gk_torch.Error, match="no argument is there")
    with torch.cuda.stream(torch.cuda.Stream()), refusal:
        lua("gk.ones({2}, {device = 'cuda'})")


def test_a_file_may_be_saved_on_windows_and_require_its_neighbour(tmp_path):
    (tmp_path / "gain_of_file.lua").write_text("return 3")
    text = '\ufeff#!/usr/bin/env gk\r\nlocal gain = require "gain_of_file"\r\nreturn gain * ...\r\n'
    (tmp_path / "main.lua").write_bytes(text.encode() + b"-- \xe9t\xe9")
    assert lua(tmp_path / "main.lua", 2) == 6


def test_an_op_may_keep_constants_and_have_a_closure_as_its_ctx(device):
    op = gk_torch.Op(
        """local gain = gk.full({}, 2)
        return {
          forward = function(x)
            local y = (x * gain):exp()
            return y, { finish = function(dy) return dy * y * gain end }
          end,
          backward = function(ctx, dy) return ctx.finish(dy) end,
        }""",
        device=device,
    )
    for _ in range(2):
        x = [torch.randn(5, device=device, requires_grad=True)]
        assert_near(results_and_gradients(op, x), results_and_gradients(lambda t: (2 * t).exp(), x))


def test_a_missing_gradient_is_an_error(device):
    x = torch.ones(3, device=device, requires_grad=True)
    op = gk_torch.Op("{forward = function(x) return x * 2 end, backward = function() end}")
    with pytest.raises(gk_torch.Error, match="argument 1 requires a gradient"):
        op(x).sum().backward()
    with pytest.raises(gk_torch.Error, match="plain function, which has no backward"):
        gk_torch.Op("function(x) return x * 2 end")(x).sum().backward()


@pytest.mark.parametrize(
    ("arguments", "results", "owner"),
    [
        ("a, b", "nil, dy", "b"),
        ("a, b", "dy", "a"),
        ("a, b", "dy, false", "a"),
        ("n, a, b", "nil, dy, nil", "a"),
        ("n, a, b", "nil, dy", "b"),
        ("n, a, b", "nil, nil, dy", "b"),
        ("n, a, b", "dy", "a"),
    ],
)
def test_a_gradient_may_be_left_out(arguments, results, owner):
    op = gk_torch.Op(
        f"{{forward = function({arguments}) return a + b end,"
        f" backward = function(_, dy) return {results} end}}"
    )

    def gradient(wanted):
        given = {"n": 3} | {key: torch.ones(2, requires_grad=key == wanted) for key in "ab"}
        return torch.autograd.grad(op(*map(given.get, arguments.split(", "))).sum(), given[wanted])

    assert gradient(owner)[0].tolist() == [1, 1]
    with pytest.raises(gk_torch.Error, match="requires a gradient"):
        gradient("ab".replace(owner, ""))


def test_a_gradient_of_the_wrong_shape_is_an_error():
    op = gk_torch.Op("{forward = gk.exp.forward, backward = function(_, dy) return dy:sum() end}")
    with pytest.raises(gk_torch.Error, match=r"for each of {\[3\]}, but gave {\[\]}"):
        op(torch.ones(3, requires_grad=True)).sum().backward()


def test_only_tensors_may_depend_on_the_data_of_a_traced_op():
    class Subclass(torch.Tensor):
        pass

    op, x = gk_torch.Op("function(x) return { x * 2, x:sum():item() } end"), torch.ones(3)
    assert op(x)[1] == op(x.as_subclass(Subclass))[1] == 3
    chosen = gk_torch.Op(
        "function(x) return gk.sparse.from_dense(x, gk.layout.topk(x, {block = 1, k = 1})) end"
    )
    for function, given in [
        (lambda t: op(t)[0], x),
        (lambda t: chosen(t).blocks, 1 - torch.eye(2)),
    ]:
        with pytest.raises(gk_torch.Error, match="must always give the same numbers"):
            torch.compile(function, fullgraph=True, backend="aot_eager")(given)


def test_numpys_numbers_pass_and_its_booleans_do_not():
    assert lua("{...}", numpy.int32(3), numpy.float32(0.5)) == [3, 0.5]
    with pytest.raises(TypeError, match="cannot take"):
        lua("...", numpy.False_)
    assert gk_torch.gmm(torch.ones(3, 2), torch.ones(2, 2, 1), numpy.array([1, 2])).sum() == 6


def test_tracing_an_op_that_cannot_take_zeros_needs_a_fake(device):
    given = (
        torch.ones(4, 8, device=device),
        torch.ones(2, 8, 3, device=device),
        torch.tensor([1, 3], device=device),
    )

    def traced(**options):
        op = gk_torch.Op("gk.gmm", **options)
        return torch.compile(lambda *t: op(*t), fullgraph=True, backend="aot_eager")(*given)

    with pytest.raises(Exception, match="give it `fake`"):
        traced()
    assert traced(fake=lambda a, b, sizes: a.new_empty(4, 3)).sum() == 96
    with pytest.raises(gk_torch.Error, match="but was traced as giving"):
        traced(fake=lambda a, b, sizes: a.new_empty(4, 4))


def test_a_layout_that_is_chosen_from_a_tensor(device):
    q = torch.randn(1, 1, 64, 32, device=device)
    chosen = gk_torch.layout(
        "gk.layout.topk(..., {block = 32, k = 2})", torch.eye(2, device=device)
    )
    halves = q.view(1, 2, 32, 32)
    wanted = F.scaled_dot_product_attention(halves, halves, halves).reshape(q.shape)
    assert_near([gk_torch.attention(q, q, q, chosen)], [wanted])
    assert "64" in repr(chosen)


def with_parameters(function, module, x):
    wanted = [p for p in module.parameters() if p.requires_grad]
    return results_and_gradients(lambda t, *_: function(t), [x, *wanted])


@pytest.mark.parametrize("way", ["eager", "compiled", "autocast"])
def test_a_layer_trains_as_pytorchs_own(device, way):
    ours = gk_torch.Module(MLP, 8).to(device)
    assert list(ours.state_dict()) == ["1.weight", "1.bias", "3.weight"]
    plain = torch.nn.Sequential(
        torch.nn.Identity(), torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4, False)
    ).to(device)
    plain.load_state_dict(ours.state_dict())
    call = torch.compile(ours, fullgraph=True, backend="aot_eager") if way == "compiled" else ours
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (ours, plain)]
    for x in torch.randn(3, 5, 8, device=device):
        with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
            ys = [call(x), plain(x)]
        assert ys[0].dtype == ys[1].dtype
        for y, optimizer in zip(ys, optimizers, strict=True):
            optimizer.zero_grad()
            y.square().sum().backward()
            optimizer.step()
    assert_near(list(ours.parameters()), list(plain.parameters()), ys[0].dtype)


def test_ties_frozen_parameters_and_buffers(device):
    module = gk_torch.Module(COUNTER, device=device)
    assert list(module.state_dict()) == ["written", "first.weight", "first.bias", "second.bias"]
    assert not module.second.bias.requires_grad

    def plain(x):
        h = F.linear(x, module.first.weight, module.first.bias)
        return F.linear(h, module.first.weight, module.second.bias)

    x = torch.randn(3, 4, device=device, requires_grad=True)
    assert_near(with_parameters(module, module, x), with_parameters(plain, module, x))
    module.second.bias.requires_grad_()
    module.first.weight.requires_grad_(False)
    assert_near(with_parameters(module, module, x), with_parameters(plain, module, x))
    twin = copy.deepcopy(module)
    with torch.no_grad():
        assert torch.allclose(twin(x), plain(x), atol=1e-6)
    assert (module.written, module.assigned, twin.written) == (2, 4, 3)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_pytorch_sees_what_a_layer_writes_to_its_buffers(device, backend):
    module = gk_torch.Module(COUNTER, device=device)

    def step(x):
        before = module.written + 0.5
        module(x)
        return before

    step = torch.compile(step, fullgraph=True, backend=backend) if backend else step
    assert [step(torch.ones(1, 4, device=device)) for _ in range(2)] == [0.5, 1.5]
    assert module.assigned == 4


def test_the_first_weights_follow_pytorchs_seed(device):
    def weight(seed):
        torch.manual_seed(seed)
        return gk_torch.Module("gk.nn.Linear(4, 4)", device=device).weight

    assert torch.equal(weight(1), weight(1)) and not torch.equal(weight(1), weight(2))


def test_backward_runs_in_the_mode_of_its_forward(device):
    module = gk_torch.Module(
        """local Gain = gk.nn.Module:extend("Gain")
        function Gain:init() self.training = true end
        function Gain:forward(x) return x * (self.training and 2 or 1) end
        function Gain:backward(_, dy) return dy * (self.training and 2 or 1) end
        return Gain()"""
    )
    x = torch.ones(1, device=device, requires_grad=True)
    y = module(x)
    assert copy.deepcopy(module).eval()(x) == 1
    assert y == torch.autograd.grad(y, x)[0] == 2


def test_train_and_eval_switch_dropout(device):
    module, x = gk_torch.Module("gk.nn.Dropout(0.5)"), torch.ones(256, device=device)
    assert 0 < module(x).count_nonzero() < 256
    assert torch.equal(module.eval()(x), x)
    assert module.train()(x).count_nonzero() < 256


def test_a_layer_frees_its_memory_at_once(device, no_collector):
    module, x = gk_torch.Module(MLP, 8, device=device), torch.randn(5, 8, device=device)
    before = lua("gk.memory(...).live", device)
    module(x)
    module(x).sum().backward()
    assert lua("gk.memory(...).live", device) == before


LAYERS = {
    "Attention": ("gk.nn.Attention(32, 4, {kv_heads = 2, qk_norm = 'head'})", (2, 9, 32)),
    "MoE with a buffer": ("gk.nn.MoE(16, 8, 4, {choice_bias = true})", (2, 9, 16)),
    "MoE": ("gk.nn.MoE(16, 8, 4)", (2, 9, 16)),
    "GroupNorm": ("gk.nn.GroupNorm(2, 8)", (2, 3, 8)),
    "Recompute": ("gk.nn.Recompute(gk.nn.SwiGLU(8, 16))", (3, 8)),
    "SparseLinear": ("gk.nn.SparseLinear(gk.layout.causal{rows = 32, block = 16})", (3, 32)),
    "LoRA": ("gk.nn.LoRA(gk.nn.Linear(32, 32):quantize('fp8'))", (3, 32)),
    "a model": (
        """gk.models.new{model_type = "qwen3_moe", vocab_size = 50, hidden_size = 32, head_dim = 16,
        num_hidden_layers = 2, num_attention_heads = 2, num_key_value_heads = 1, num_experts = 4,
        num_experts_per_tok = 2, moe_intermediate_size = 16, tie_word_embeddings = true}""",
        None,
    ),
}
IN_LUA = """
local source, x, dy = ...
local layer = load("gk.seed(1) return " .. source)()
local y, ctx = layer:forward(x)
layer:backward(ctx, dy)
local all = { y }
for i, parameter in ipairs(layer:parameters()) do all[i + 1] = parameter.grad end
return all
"""


@pytest.mark.parametrize(("source", "shape"), LAYERS.values(), ids=LAYERS)
def test_built_in_layers_give_what_they_do_in_lua(device, source, shape):
    x = (torch.randn(shape) if shape else torch.randint(50, (2, 7))).to(device)
    module = gk_torch.Module(f"gk.seed(1) return {source}", device=device)
    y = module(x)
    dy = torch.randn_like(y)
    y.backward(dy)
    got = [y, *[p.grad for p in module.parameters() if p.requires_grad]]
    wanted = lua(IN_LUA, source, x, dy)
    assert_near(*[sorted(side, key=lambda t: t.norm().item()) for side in (got, wanted)])
    with torch.no_grad():
        assert_near([module(x)], [y])
