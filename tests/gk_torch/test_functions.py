"""Each function and its gradients against plain PyTorch in float64, in every way of calling it."""

import pytest
import torch
from cases import CASES, assert_near, in_double, make_inputs, results_and_gradients
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_same(got, wanted):
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


def listed(y):
    return y if isinstance(y, list) else [y]


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_results_and_gradients(case, device, dtype):
    inputs = make_inputs(case, device, dtype)
    wanted = results_and_gradients(case.plain, in_double(inputs))
    assert_near(results_and_gradients(case.ours, inputs), wanted, dtype)


@every_case
def test_any_one_input_may_want_a_gradient(case, device):
    inputs = make_inputs(case, device)
    floats = [i for i, t in enumerate(inputs) if t.requires_grad]
    wanted = results_and_gradients(case.ours, inputs)[-len(floats) :]
    for chosen, grad in zip(floats, wanted, strict=True):
        some = [t if i == chosen else t.detach() for i, t in enumerate(inputs)]
        assert_near(results_and_gradients(case.ours, some)[-1:], [grad])


@every_case
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(case, device, mode):
    inputs = make_inputs(case, device)
    wanted = listed(case.ours(*inputs))
    with mode():
        got = listed(case.ours(*inputs))
    assert_same(got, wanted)
    assert not any(y.requires_grad for y in got)


@every_case
def test_autocast(case, device):
    inputs = [
        t.bfloat16().float().detach().requires_grad_() if t.requires_grad else t
        for t in make_inputs(case, device)
    ]
    got = results_and_gradients(torch.autocast(device, torch.bfloat16)(case.ours), inputs)
    assert (got[0].dtype, got[-1].dtype) == (
        torch.bfloat16 if case.is_cast else torch.float32,
        torch.float32,
    )
    assert_near(got, results_and_gradients(case.plain, in_double(inputs)), torch.bfloat16)


@every_case
@pytest.mark.parametrize("dynamic", [False, True])
def test_tracing_the_whole_graph(case, device, dynamic):
    inputs = make_inputs(case, device)
    compiled = torch.compile(case.ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    wanted = results_and_gradients(case.ours, inputs)
    assert_near(results_and_gradients(compiled, inputs), wanted)
    with torch.no_grad():
        assert_same(listed(compiled(*inputs)), listed(case.ours(*inputs)))


def all_cases(inputs):
    """The arithmetic on both sides gives the compiler buffers that it would like to reuse."""
    return [
        y * 2 + 1
        for case, given in zip(CASES.values(), inputs, strict=True)
        for y in listed(case.ours(*[t * 0.5 if t.is_floating_point() else t for t in given]))
    ]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(device, mode):
    if (device, mode) == ("cpu", "reduce-overhead"):
        pytest.skip("the CPU has no graphs")
    compiled = torch.compile(all_cases, fullgraph=True, mode=mode)
    for _ in range(4):
        inputs = [make_inputs(case, device) for case in CASES.values()]
        flat = [t for given in inputs for t in given]
        torch.compiler.cudagraph_mark_step_begin()
        got = results_and_gradients(lambda *_, given=inputs: compiled(given), flat)
        assert_near(got, results_and_gradients(lambda *_, given=inputs: all_cases(given), flat))


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "gk":
            self.calls.append((operator, arguments))
        return operator(*arguments, **(options or {}))


@every_case
def test_opcheck(case, device):
    """On the operators' calls in a traced training step."""
    inputs = make_inputs(case, device)
    step = make_fx(lambda *given: results_and_gradients(case.ours, given))(*inputs)
    with torch.no_grad(), OperatorCalls() as seen:
        step(*inputs)
    assert {torch.ops.gk.forward.default, torch.ops.gk.backward.default} <= dict(seen.calls).keys()
    for operator, (call, given, *rest) in seen.calls:
        given = [t.detach() for t in given]
        if operator is torch.ops.gk.forward.default:
            torch.library.opcheck(torch.ops.gk.call, (call, given, *rest))
            given = [t.requires_grad_(t.is_floating_point()) for t in given]
        torch.library.opcheck(operator, (call, given, *rest))


@every_case
@pytest.mark.parametrize("is_warm", [True, False])
def test_cuda_graph(case, cuda, is_warm):
    inputs, graph = make_inputs(case, cuda, torch.bfloat16), torch.cuda.CUDAGraph()
    if is_warm:
        results_and_gradients(case.ours, inputs)
    with torch.cuda.graph(graph):
        got = results_and_gradients(case.ours, inputs)
    for _ in range(2):
        for t, new in zip(inputs, make_inputs(case, cuda, torch.bfloat16), strict=True):
            t.detach().copy_(new.detach())
        graph.replay()
        fresh = [t.detach().requires_grad_(t.requires_grad) for t in inputs]
        assert_same(got, results_and_gradients(case.ours, fresh))


@every_case
def test_the_current_stream(case, cuda):
    """On any other stream, gk would read its inputs before they are written."""
    inputs = make_inputs(case, cuda)
    wanted = results_and_gradients(case.ours, inputs)
    late = [torch.zeros_like(t, requires_grad=t.requires_grad) for t in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for t, values in zip(late, inputs, strict=True):
            t.detach().copy_(values.detach())
        assert_same(results_and_gradients(case.ours, late), wanted)
