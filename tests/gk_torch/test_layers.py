"""The drop-in layers, and gk as the experts of transformers' models."""

import gk_torch
import pytest
import torch
import torch.nn.functional as F
import transformers
from cases import assert_near, results_and_gradients


@pytest.mark.parametrize("shape", [(0,), (7,), (3, 11)], ids=str)
def test_group_sorts_as_pytorch_does(device, shape):
    ids = torch.randint(4, shape, device=device, dtype=torch.int32)
    x = torch.randn(*shape, 6, device=device)
    rows, info = gk_torch.group(x, ids, 5)
    ids_sorted, ids_indices = ids.flatten().sort(stable=True)
    got = [rows, info.ids_sorted, info.ids_indices, info.batch_sizes, gk_torch.ungroup(rows, info)]
    wanted = [
        x.view(-1, 6)[ids_indices],
        ids_sorted,
        ids_indices,
        ids_sorted.bincount(minlength=5),
        x,
    ]
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert info.shape == shape
    with pytest.raises(ValueError, match="x has shape"):
        gk_torch.group(x.unsqueeze(0), ids, 5)
    with pytest.raises(ValueError, match=f"info has {ids.numel()} rows"):
        gk_torch.ungroup(torch.ones(2, 6), info)
    with pytest.raises(TypeError, match="ids must be a Tensor, got list"):
        gk_torch.group(x, ids.tolist(), 5)
    for takes_info in (gk_torch.ungroup, gk_torch.GroupedLinear(6, 6, 5)):
        with pytest.raises(TypeError, match="info must be a GroupInfo, got Tensor"):
            takes_info(x, info.batch_sizes)


@pytest.mark.parametrize("bias", [True, False])
def test_grouped_linear(device, bias):
    layer = gk_torch.GroupedLinear(16, 8, 3, bias=bias).to(device)
    assert layer.weight.shape == (3, 8, 16) and len(layer.state_dict()) == 1 + bias
    ids = torch.randint(3, (20,), device=device)

    def ours(x, *_):
        rows, info = gk_torch.group(x, ids, 3)
        return gk_torch.ungroup(layer(rows, info), info)

    def plain(x, weight, *rest):
        return torch.einsum("rk,rnk->rn", x, weight[ids]) + (rest[0][ids] if bias else 0)

    inputs = [torch.randn(20, 16, device=device, requires_grad=True), *layer.parameters()]
    wanted = results_and_gradients(plain, inputs)
    assert_near(results_and_gradients(ours, inputs), wanted)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_near(results_and_gradients(compiled, inputs), wanted)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("affine", [True, False])
def test_group_norm(device, memory_format, affine):
    ours = gk_torch.GroupNorm(4, 16, affine=affine, device=device, act="Swish")
    plain = torch.nn.GroupNorm(4, 16, affine=affine, device=device)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(2, 16, 5, 3, device=device).to(memory_format=memory_format).requires_grad_()
    got = results_and_gradients(lambda t, *_: ours(t), [x, *ours.parameters()])
    wanted = results_and_gradients(
        lambda t, *_: F.silu(plain(t.contiguous())), [x, *plain.parameters()]
    )
    assert_near(got, wanted)
    assert got[0].stride() == x.stride()
    with pytest.raises(ValueError, match="got 'relu'"):
        gk_torch.GroupNorm(4, 16, act="relu")


SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
MODELS = {
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 4, "moe_intermediate_size": 16}),
    "gelu": ("mixtral", {"num_local_experts": 4, "hidden_act": "gelu"}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}),
}


def new_model(name, implementation, device):
    kind, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SMALL, **fields)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation
    )
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model.to(device)


def loss_and_gradients(model, ids):
    loss = model(ids, labels=ids, use_cache=False).loss
    return [
        loss,
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))]),
    ]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("way", ["eager", "compiled", "checkpointed"])
def test_transformers_trains_with_gks_experts(device, name, way):
    ids = torch.randint(50, (2, 12), device=device)
    model = new_model(name, "gk", device)
    if way == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if way == "compiled":
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = loss_and_gradients(model, ids)
    assert {"GkOp", "gk::forward"} & {event.name for event in profile.events()}
    assert_near(got, loss_and_gradients(new_model(name, "eager", device), ids))


@pytest.mark.parametrize("name", ["mixtral", "gelu"])
def test_an_id_past_the_last_is_another_ranks_expert(device, name):
    layer = new_model(name, "gk", device).model.layers[0].mlp.experts
    layer._is_expert_parallel = True
    x, weights = torch.randn(2, 32, device=device), torch.ones(2, 2, device=device)
    got = layer(x, torch.tensor([[1, 4], [4, 4]], device=device), weights)
    assert_near([got[:1]], [layer(x[:1], torch.tensor([[1]], device=device), weights[:1, :1])])
    assert got[1].count_nonzero() == 0
