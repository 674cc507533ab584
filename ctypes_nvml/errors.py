"""What can go wrong with NVML, and which of it is worth another try."""

# Driver not loaded, timeout, in use, memory, insufficient resources, not ready, unknown.
TRANSIENT_CODES = frozenset({9, 10, 19, 20, 23, 27, 999})
GPU_IS_LOST = 15


class NvmlError(Exception):
    """`code` is NVML's return code, or None when the child hung, crashed or could not load it."""

    def __init__(self, message: str, code: int | None = None, transient: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.transient = transient or code in TRANSIENT_CODES
