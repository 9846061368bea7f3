import pytest

from rbln_cli.targets.cpu import _native


@pytest.fixture(params=_native.supported_isas())
def isa(request):
    return request.param
