"""Python's collector is held back for a while, and then is as the program set it."""

import gc

import pytest

from pallasim.python_gc import rare_collections


@pytest.mark.parametrize("young", [0, 500])
def test_the_programs_thresholds_return_after_the_last_use(request, young):
    usual = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*usual))
    gc.set_threshold(young, 5)
    with rare_collections:
        with rare_collections:
            pass
        held = gc.get_threshold()[0]
    assert (held > young) if young else (held == 0)  # with 0, the program has turned collections off
    assert gc.get_threshold()[:2] == (young, 5)
