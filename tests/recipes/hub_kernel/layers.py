"""SiLU twice: as an operator in the build's own namespace, and as a Triton kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

BLOCK = 16384


# Like the Hub's activations, it writes into a tensor that its caller has made.
@torch.library.custom_op("_mock_activation_cpu_1a2b3c4::silu", mutates_args=["out"])
def silu_operator(out: Tensor, x: Tensor) -> None:
    torch.mul(x, x.sigmoid(), out=out)


@triton.jit
def silu_kernel(out, x, size: tl.constexpr):
    offsets = tl.program_id(0) * size + tl.arange(0, size)
    values = tl.load(x + offsets)
    tl.store(out + offsets, values / (1 + tl.exp(-values)))


def launch_silu_kernel(out, x):
    silu_kernel[(x.numel() // BLOCK,)](out, x, BLOCK)


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kernel):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        kernel(out, x)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return torch.ops.aten.silu_backward(gradient, *ctx.saved_tensors), None


class OperatorSilu(nn.Module):
    def forward(self, x):
        return Silu.apply(x, silu_operator)


class TritonSilu(nn.Module):
    def forward(self, x):
        return Silu.apply(x, launch_silu_kernel)
