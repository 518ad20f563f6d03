"""The operations that all cores of a TPU share, and the TensorCore's own. Comments list attributes."""

from pallasim.ir.signature import Signature

SIGNATURES = {
    # Another core, of this device or another. None stands for the running core's own index.
    "peer": Signature("core subcore *device", addresses=("core", "subcore", "device")),  # kind; logical
    # add; pipelined: whether `emit_pipeline` starts it
    "dma_start": Signature("source target semaphore source_semaphore peer", writes=("target",)),
    "dma_wait": Signature("ref semaphore"),
    "semaphore_signal": Signature("semaphore amount peer", addresses=("amount",)),
    "semaphore_wait": Signature("semaphore amount", addresses=("amount",)),  # decrement
    "semaphore_read": Signature("semaphore"),
    "barrier_semaphore": Signature(),  # allocation
    # The pipeline of `pallas_call`.
    "input_window": Signature("array"),  # allocation, whose details are a BlockShape
    "output_window": Signature("array", writes=("array",)),  # allocation
    "window_move": Signature("window *indices", addresses=("indices",)),
    "grid": Signature("*bounds_and_state", region="loop"),  # parallel: a flag for each axis
    "prng_seed": Signature("*seeds"),
    "prng_bits": Signature(),  # shape
    "mxu_push": Signature("right"),  # mxu; register
    "mxu_multiply": Signature("left accumulator", writes=("accumulator",)),  # mxu; register; product
    "mxu_pop": Signature("accumulator", writes=("accumulator",)),  # mxu; rows
}
