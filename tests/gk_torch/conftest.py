"""Every test that takes `device` runs on the CPU and on a GPU."""

import gc
import os

import gk_torch
import pytest
import torch


def need_gpu():
    if torch.cuda.is_available():
        return
    if os.environ.get("GK_REQUIRE_GPU") == "1":
        pytest.fail("GK_REQUIRE_GPU=1, but PyTorch finds no GPU")
    pytest.skip("there is no GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        need_gpu()
    return request.param


@pytest.fixture
def cuda():
    need_gpu()
    return "cuda"


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
    yield
    gk_torch.synchronize()


@pytest.fixture
def no_collector():
    """Neither Python's collector nor Lua's runs, so memory goes at once or not at all."""
    gc.collect()
    gc.disable()
    gk_torch.lua("collectgarbage() collectgarbage('stop')")
    yield
    gk_torch.lua("collectgarbage('restart')")
    gc.enable()
