"""What torch does on GPUs that we do not have, as its source describes it. These are mocks."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rbln_cli
from rbln_cli.targets.cuda import decoding, executor, program, torch_backend
from rbln_cli.verify.check import verify
from tests import tiny


class WithoutBfloat16Products(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if any(word in str(op) for word in ("mm", "convolution", "attention")):
            assert all(getattr(arg, "dtype", None) != torch.bfloat16 for arg in arguments), op
        return op(*arguments, **options or {})


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [((7, 0), torch.float32), ((7, 5), torch.float32), ((8, 0), torch.bfloat16)],
)
def test_products_are_bfloat16_from_ampere_on(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert torch_backend.product_dtype(torch.bfloat16, torch.device("cuda")) == dtype


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma3", {"dtype": "bfloat16"}),
        pytest.param("gemma3", {"quantization": {"weights": "int8"}}, marks=pytest.mark.slow),
        ("depth_metric", {"dtype": "bfloat16"}),
    ],
)
def test_a_gpu_before_ampere_is_given_no_bfloat16_product(family, keys, artifact, monkeypatch):
    real = torch_backend.product_dtype
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch_backend, "MAX_DEQUANTIZED_WEIGHTS", 1 << 12)
    for module in (torch_backend, program, executor):
        monkeypatch.setattr(module, "product_dtype", lambda d, _: real(d, torch.device("cuda")))
    model = rbln_cli.load(artifact(family, target="cuda", **keys), device="cpu")
    with WithoutBfloat16Products():
        if family == "gemma3":
            model.generate("Hi", images=[tiny.image()], max_new_tokens=2)
        else:
            model.depth(tiny.image())
    assert verify(model).ok


class Cuda:
    """One workspace for each stream, in the memory of the graph that first needs it. Dropping a
    graph frees its memory. Each device's pool has one stream, so that all captures share it."""

    def __init__(self):
        self.workspaces, self.capturing = {}, None

    class Graph:
        workspace = stream = None

    @contextmanager
    def graph(self, graph, stream="the first GPU's", capture_error_mode=None):
        graph.stream, self.capturing = stream, graph
        yield

    def multiply(self):
        graph = self.capturing
        graph.workspace = self.workspaces.setdefault(graph.stream, graph)


def test_each_graph_owns_its_workspace_and_is_captured_on_its_own_device(monkeypatch):
    cuda = Cuda()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", cuda.Graph)
    monkeypatch.setattr(torch.cuda, "graph", cuda.graph)
    monkeypatch.setattr(torch.cuda, "Stream", str)
    monkeypatch.setattr(
        torch._C, "_cuda_clearCublasWorkspaces", cuda.workspaces.clear, raising=False
    )
    devices = ["cuda:0", "cuda:0", "cuda:1"]
    cuda.workspaces["cuda:0"] = "left by other code"
    graphs = [decoding.capture(cuda.multiply, torch.device(name)) for name in devices]
    assert [graph.workspace for graph in graphs] == graphs and not cuda.workspaces
    assert [graph.stream for graph in graphs] == devices
