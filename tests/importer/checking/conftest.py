import pytest

from support import compiling_quickly


@pytest.fixture(autouse=True)
def quick_compiler():
    """A check compiles many modules, and these tests are about what it makes of them."""
    with compiling_quickly():
        yield
