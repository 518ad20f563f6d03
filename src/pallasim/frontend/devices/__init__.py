"""Makes JAX's CPU devices answer as a chosen chip, while JAX keeps compiling for the CPU."""

from pallasim.frontend.devices.versions import require_supported_jax

# The modules below reach into JAX's internals, and would fail obscurely on another version.
require_supported_jax()

from pallasim.frontend.devices.backend import dedicate_process, request_devices  # noqa: E402
from pallasim.frontend.devices.impersonation import current_chip, impersonate  # noqa: E402
from pallasim.frontend.devices.table import find_chip, known_chips  # noqa: E402

__all__ = ["current_chip", "dedicate_process", "find_chip", "impersonate", "known_chips", "request_devices"]
