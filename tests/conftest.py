"""Every test sees eight CPU devices, whatever is installed."""

import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

pytest_plugins = ["pytester"]

pytest.register_assert_rewrite("outcomes")
