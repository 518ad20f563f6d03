"""Makes JAX's CPU devices answer as a chosen chip, while JAX keeps compiling for the CPU."""

from pallasim.frontend.devices.backend import dedicate_process, request_devices
from pallasim.frontend.devices.impersonation import current_chip, impersonate
from pallasim.frontend.devices.table import find_chip, known_chips

__all__ = ["current_chip", "dedicate_process", "find_chip", "impersonate", "known_chips", "request_devices"]
