"""Tests that take `device` run on torch's CPU device, and on a GPU if there is one."""

import pytest
import torch

import rbln_cli

HAS_GPU = torch.cuda.is_available()
GPU = [pytest.mark.cuda, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=GPU)])
def gpu(request):
    return request.param


@pytest.fixture
def on_device(artifact, device):
    return lambda model, **keys: rbln_cli.load(
        artifact(model, target="cuda", **keys), device=device
    )
