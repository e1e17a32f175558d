import pytest


@pytest.fixture(params=["reference", "cpu"])
def device(request):
    return request.param
