import pytest

from tests.migrate.helpers import FORMS


@pytest.fixture(params=FORMS)
def stored(request):
    return FORMS[request.param]
