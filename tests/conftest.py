"""Every test sees eight CPU devices, whatever is installed."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

pytest_plugins = ["pytester"]
