"""What PyTorch expects of any function: its checks, its memory, its errors, and its threads."""

import concurrent.futures
import multiprocessing
import time

import gk_torch
import pytest
import torch
from cases import CASES, assert_near, make_inputs, results_and_gradients
from torch.utils.checkpoint import checkpoint

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
DROPOUT = gk_torch.Op("gk.dropout", random=True)


def held_bytes(device):
    """PyTorch's count on a GPU. On the CPU it has none, and gk's is of what Lua still holds."""
    if device == "cuda":
        return torch.cuda.memory_allocated()
    return gk_torch.lua("gk.memory('cpu').live")


def gmm_inputs(device):
    return make_inputs(CASES["gmm"], device)


@pytest.mark.parametrize("changed", [0, 1, 2])
def test_a_changed_input_is_caught(device, changed):
    inputs = [t.clone() for t in gmm_inputs(device)]
    y = gk_torch.gmm(*inputs)
    inputs[changed].mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_may_be_changed_unless_backward_needs_it(device):
    inputs = gmm_inputs(device)
    got = results_and_gradients(lambda *given: gk_torch.gmm(*given).relu_(), inputs)
    assert_near(got, results_and_gradients(lambda *given: gk_torch.gmm(*given).relu(), inputs))
    y = gk_torch.attention(*make_inputs(CASES["attention"], device)).relu_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_backward_twice_needs_retain_graph_and_there_is_no_second_order(device):
    a, b, sizes = gmm_inputs(device)
    loss = gk_torch.gmm(a, b, sizes).sum()
    (first,) = torch.autograd.grad(loss, a, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()
    assert torch.equal(first, torch.autograd.grad(loss, a)[0])
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@every_case
def test_a_dropped_result_frees_its_memory_at_once(case, device, no_collector):
    inputs = make_inputs(case, device)
    results_and_gradients(case.ours, inputs)  # so that layouts have their tables
    before = held_bytes(device)
    case.ours(*inputs)
    assert held_bytes(device) == before
    with torch.no_grad():
        case.ours(*inputs)
    assert held_bytes(device) == before
    results_and_gradients(case.ours, inputs)
    assert held_bytes(device) == before


def test_inputs_and_the_ctx_go_with_the_graph(device, no_collector):
    a, b, sizes = gmm_inputs(device)
    before, x = held_bytes(device), a * 2
    storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    y = gk_torch.gmm(x, b, sizes, act="gelu")
    del x
    assert not storage.expired() and held_bytes(device) > before
    del y
    assert storage.expired() and held_bytes(device) == before


def test_a_result_is_an_ordinary_tensor(device):
    x = torch.arange(6.0, device=device)
    same = gk_torch.Op("function(x) return { x, x } end")(x)
    same[0].zero_()
    assert torch.equal(same[1], x) and x[5] == 5
    y = gk_torch.Op("gk.exp")(x)
    assert not y._is_view() and y.untyped_storage().resizable()


def test_an_op_cannot_write_to_its_inputs(device):
    x = torch.ones(3, device=device)
    with pytest.raises(gk_torch.Error, match="read-only"):
        gk_torch.Op("function(x) return x:mul_(2) end")(x)
    assert x.sum() == 3


@every_case
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint(case, device, use_reentrant, no_collector):
    def loss(*given):
        y = case.ours(*[t * 2 if t.requires_grad else t for t in given])
        return sum(t.square().sum() for t in (y if isinstance(y, list) else [y]))

    inputs = make_inputs(case, device)
    floats = [t for t in inputs if t.requires_grad]
    wanted = torch.autograd.grad(loss(*inputs), floats)
    before = held_bytes(device)
    total = checkpoint(loss, *inputs, use_reentrant=use_reentrant)
    assert held_bytes(device) <= before + 512
    total.backward()
    assert_near([t.grad for t in floats], wanted)


@every_case
def test_saved_tensors_may_be_moved(case, device):
    inputs = make_inputs(case, device)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)
    with hooks:
        got = results_and_gradients(case.ours, inputs)
    assert_near(got, results_and_gradients(case.ours, inputs))


def test_a_weight_may_get_new_memory_before_backward_as_under_fsdp(device):
    a, b, sizes = gmm_inputs(device)
    wanted = torch.autograd.grad(gk_torch.gmm(a, b, sizes).sum(), a)
    loss, old = gk_torch.gmm(a, b, sizes).sum(), b.data
    b.data = old.clone()
    old.zero_()
    assert_near(torch.autograd.grad(loss, a), wanted)


def test_random_ops_follow_pytorchs_generator(device):
    x = torch.ones(256, device=device, requires_grad=True)
    torch.manual_seed(1)
    first, second = DROPOUT(x, 0.5), DROPOUT(x, 0.5)
    torch.manual_seed(1)
    again = checkpoint(DROPOUT, x, 0.5, use_reentrant=False)
    assert torch.equal(first, again) and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0], first)
    both = torch.compile(
        lambda: [DROPOUT(x, 0.5), DROPOUT(x, 0.5)], fullgraph=True, backend="aot_eager"
    )()
    assert not torch.equal(*both)
    with pytest.raises(gk_torch.Error, match="random=True"):
        gk_torch.Op("gk.dropout")(x, 0.5)


def test_a_replay_draws_anew(cuda):
    x, graph = torch.ones(256, device=cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = DROPOUT(x, 0.5)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert 0 < first.count_nonzero() < 256 and not torch.equal(first, y)


def test_a_graph_outlives_its_layout_and_a_refused_wait(cuda):
    q = torch.randn(1, 2, 300, 64, device=cuda, dtype=torch.bfloat16)
    causal = gk_torch.layout("gk.layout.causal{rows = 300, block = 128}")
    wanted, graph = gk_torch.attention(q, q, q, causal), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(gk_torch.Error, match="cannot be captured"):
            gk_torch.lua("(...):sum():item()", q)
        y = gk_torch.attention(q, q, q, causal)
    del causal
    gk_torch.lua("collectgarbage() collectgarbage() gk.trim_memory('cuda')")
    other = gk_torch.layout("gk.layout.window{rows = 300, block = 128, left = 0, right = 300}")
    gk_torch.attention(q, q, q, other)
    graph.replay()
    assert torch.equal(y, wanted)


def test_an_error_has_gks_message_and_loses_nothing(device, no_collector):
    a, b, sizes = gmm_inputs(device)
    before = held_bytes(device)
    with pytest.raises(gk_torch.Error, match=r"^gmm: .*\b31\b"):
        gk_torch.gmm(a[:, 1:], b, sizes)
    with pytest.raises(gk_torch.Error, match="^gmm: sizes add up to 65, but there are 64 rows"):
        gk_torch.gmm(a, b, torch.tensor([40, 1, 3, 21]))
    with pytest.raises(gk_torch.Error, match='unknown option "acts"'):
        gk_torch.gmm(a, b, sizes, acts="relu")
    with pytest.raises(TypeError, match="gk cannot take {1}"):
        gk_torch.gmm(a, b, sizes, bias={1})
    assert held_bytes(device) == before
    with pytest.raises(gk_torch.Error, match="no dtype"):
        gk_torch.gmm(a, b, sizes.short())
    assert gk_torch.gmm(a, b, sizes.cpu()).shape == (64, 24)


def test_a_wrong_value_on_a_gpu_is_raised_by_a_later_call(cuda):
    a, b, sizes = gmm_inputs(cuda)
    gk_torch.gmm(a, b, sizes + 1)
    torch.cuda.synchronize()
    with pytest.raises(gk_torch.Error, match="sizes add up to 68"):
        gk_torch.gmm(a, b, sizes)
    gk_torch.gmm(a, b, sizes)


def test_running_out_of_memory_is_pytorchs_error(cuda):
    torch.cuda.set_per_process_memory_fraction(0.05)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            gk_torch.lua("gk.empty{gk.memory().limit // 16}", device=cuda)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_threads_take_turns(device):
    case = CASES["moe"]
    inputs = make_inputs(case, device)
    wanted = results_and_gradients(case.ours, inputs)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: results_and_gradients(case.ours, inputs), range(200)):
            assert all(map(torch.equal, got, wanted))


def test_a_child_of_a_fork_can_use_the_cpu(device):
    """Even if the parent has used a GPU, and another of its threads is inside gk."""
    gk_torch.gmm(*gmm_inputs(device))
    relu, x = gk_torch.Op("gk.relu"), torch.ones(3)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(gk_torch.lua, "local start = os.clock() repeat until os.clock() > start + 0.3")
        time.sleep(0.05)
        child = multiprocessing.get_context("fork").Process(target=relu, args=(x,), daemon=True)
        child.start()
    child.join(30)
    assert child.exitcode == 0


def test_what_is_not_supported_says_so():
    exp, x = gk_torch.Op("gk.exp"), torch.ones(3)
    with pytest.raises(NotImplementedError, match="torch.func"):
        torch.func.grad(lambda t: exp(t).sum())(x)
    with pytest.raises(NotImplementedError, match="torch.jit.trace"):
        torch.jit.trace(lambda t: exp(t), x)
    with (
        pytest.raises(NotImplementedError, match="forward-mode"),
        torch.autograd.forward_ad.dual_level(),
    ):
        exp(torch.autograd.forward_ad.make_dual(x, x))


def test_graphs_may_be_dropped_in_any_order(device, no_collector):
    x, exp = torch.randn(4, device=device, requires_grad=True), gk_torch.Op("gk.exp")
    before, ys = held_bytes(device), {i: exp(x * i) for i in range(50)}
    for i in torch.randperm(50).tolist():
        assert_near(torch.autograd.grad(ys.pop(i).sum(), x), [i * (x * i).exp()])
    assert held_bytes(device) == before


def test_a_gpu_that_is_not_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is no second GPU")
    case = CASES["moe"]
    inputs = make_inputs(case, "cuda:1")
    got = results_and_gradients(case.ours, inputs)
    assert_near(got, results_and_gradients(case.plain, inputs))
    assert torch.cuda.current_device() == 0
