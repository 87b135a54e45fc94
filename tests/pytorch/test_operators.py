"""Launchers and `ops` under autograd, opcheck and torch.compile. The programs are in tests/support/torch_user.py."""

import sys

import pytest
from helpers import SUPPORT


@pytest.fixture(params=["emulated", pytest.param("command", id="gpu", marks=pytest.mark.gpu)])
def machine(request):
    return request.getfixturevalue(request.param)


def use(machine, case):
    ran = machine.text(SUPPORT / "torch_user.py", case, program=sys.executable, TORCHINDUCTOR_CACHE_DIR=machine.cache)
    assert ran.exit == 0, ran.err


@pytest.mark.parametrize(
    "case",
    [
        "hidden_writes",
        "launchers",
        "tracers",
        "output_sizes",
        "backward_kernels",
        "pooling",
        "scalars",
        "operations",
        "transformer",
    ],
)
def test_pytorchs_conventions_hold(machine, case):
    use(machine, case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["cuda_graphs", "scalars_in_cuda_graphs"])
def test_compiled_cuda_graphs_replay_launchers_and_operations(command, case):
    use(command, case)


def test_a_function_is_launched_at_any_size_of_its_range(anywhere):
    anywhere.python(
        """
import os, warnings, torch
from gpucheck import In, Out, TorchKernel
device = "cpu" if "FAKE_ROOT" in os.environ else "cuda"
double = TorchKernel(
    name="double", function=lambda x, c: x + x if c.add else 2 * x, params={"add": [False, True]},
    args=lambda p: [In(p.n, "float32"), Out(p.n, "float32")], reference=lambda x: 2 * x, problems=[{"n": range(8, 13)}],
)
double.tune()
run = double.tuned()
for n, origin in ((9, "tuned"), (13, "default"), (12, "tuned")):
    assert (run(torch.ones(n, device=device)).sum().item(), run.origin) == (2 * n, origin)
compiled = torch.compile(lambda x: run(x + 1) + double.tuned()(x), dynamic=True, backend="eager")
with warnings.catch_warnings():
    warnings.filterwarnings("error", "Dynamo")  # as when it traces the lookup
    assert [compiled(torch.ones(n, device=device)).sum().item() for n in (8, 10)] == [48, 60]
""",
        fresh=True,
        FAKE_TORCH_DEVICE=1,
    )
