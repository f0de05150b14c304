"""What a new user does first: an installed gk_torch trains a GroupedLinear."""

import sys

import gk_torch
import torch

assert gk_torch.__file__.startswith(sys.prefix), f"it was imported from {gk_torch.__file__}"
torch.manual_seed(0)
x, ids, teacher = torch.randn(256, 16), torch.randint(4, (256,)), torch.randn(4, 8, 16)
target = torch.einsum("rk,rnk->rn", x, teacher[ids])

layer = gk_torch.GroupedLinear(16, 8, 4)
optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
for _ in range(300):
    rows, info = gk_torch.group(x, ids, 4)
    loss = (gk_torch.ungroup(layer(rows, info), info) - target).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.1e}")
torch.testing.assert_close(layer.weight, teacher, rtol=0, atol=0.01)
