"""PyTorch's own sample inputs for the operations that we have, with their gradients."""

import pytest
import tensorsmith as ts
import torch
from support import assert_close, our_dtype, ours

op_db = pytest.importorskip("torch.testing._internal.common_methods_invocations").op_db

NAMES = """
    add sub mul div floor_divide remainder pow maximum minimum eq ne lt le gt ge bitwise_and
    bitwise_or bitwise_xor bitwise_not neg abs exp log sqrt sigmoid tanh isfinite where clamp
    sum mean max min amax amin argmax argmin any all softmax log_softmax equal allclose
    index_select matmul cat stack nn.functional.relu nn.functional.linear
    nn.functional.embedding nn.functional.mse_loss nn.functional.cross_entropy
""".split()
OPS = [op for op in op_db if op.name in NAMES]
DTYPES = [
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


def converted(value, device, leaves):
    if isinstance(value, torch.Tensor):
        leaves.append((ours(value.detach(), device).requires_grad_(value.requires_grad), value))
        return leaves[-1][0]
    if isinstance(value, (list, tuple)):
        return type(value)(converted(item, device, leaves) for item in value)
    if isinstance(value, dict):
        return {name: converted(item, device, leaves) for name, item in value.items()}
    return our_dtype(value) if isinstance(value, torch.dtype) else value


def deliberately_refused(op, sample, device):
    options = sample.kwargs
    if op.name.endswith("embedding"):
        return (
            any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
            or options.get("norm_type", 2) != 2
        )
    if op.name.endswith("cross_entropy"):
        return options.get("weight") is not None or sample.args[0].is_floating_point()
    return device == "mps" and options.get("dtype") is torch.float64


def our_function(op):
    if op.name.endswith("embedding"):
        return lambda weight, index, **options: ts.nn.functional.embedding(index, weight, **options)
    if op.name == "where":
        return lambda input, condition, other: ts.where(condition, input, other)
    return getattr(ts.nn.functional if "." in op.name else ts, op.name.rpartition(".")[2])


def reference(op, sample, dtype):
    wanted = op.op(sample.input, *sample.args, **sample.kwargs)
    rounds_to_whole = op.name in ("floor_divide", "remainder") or sample.kwargs.get("rounding_mode")
    if rounds_to_whole and dtype in (torch.float16, torch.bfloat16):
        # PyTorch rounds the quotient to 16 bits first, and we round only the result.
        wide = [
            arg.double() if isinstance(arg, torch.Tensor) else arg
            for arg in (sample.input, *sample.args)
        ]
        return op.op(*wide, **sample.kwargs).to(wanted.dtype)
    return wanted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_samples(op, device, record_property):
    passed = refused = 0
    for dtype in (dtype for dtype in DTYPES if dtype in op.dtypes):
        for sample in op.sample_inputs(
            "cpu", dtype, requires_grad=dtype is torch.float32 and op.supports_autograd
        ):
            leaves = []
            args, options = converted([[sample.input, *sample.args], sample.kwargs], device, leaves)
            if deliberately_refused(op, sample, device):
                with pytest.raises((NotImplementedError, TypeError)):
                    our_function(op)(*args, **options)
                refused += 1
                continue
            got, wanted = our_function(op)(*args, **options), reference(op, sample, dtype)
            passed += 1
            if isinstance(wanted, bool):
                assert got == wanted
                continue
            pairs = (
                list(zip(got, wanted, strict=True))
                if isinstance(wanted, tuple)
                else [(got, wanted)]
            )
            for got, wanted in pairs:
                tolerance = max(TOLERANCES.get(dtype, 0), TOLERANCES.get(wanted.dtype, 0))
                assert_close(got, wanted, rtol=tolerance, atol=tolerance)
                if wanted.requires_grad:
                    assert_gradients_match(got, wanted, leaves)
    assert passed or refused
    record_property("passed", passed)
    record_property("refused", refused)


def assert_gradients_match(got, wanted, leaves):
    weights = torch.randn_like(wanted)
    got.backward(ours(weights, str(got.device)))
    leaves = [(mine, theirs) for mine, theirs in leaves if theirs.requires_grad]
    gradients = torch.autograd.grad(
        wanted, [theirs for _, theirs in leaves], weights, allow_unused=True
    )
    for (mine, _), gradient in zip(leaves, gradients, strict=True):
        if gradient is not None:
            assert_close(mine.grad, gradient, rtol=1e-3, atol=1e-3)
