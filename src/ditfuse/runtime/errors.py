"""The error of a kernel that cannot be had."""

import warnings

_warned_of: set[str] = set()


class LoadError(RuntimeError):
    """A kernel cannot be compiled or loaded. The arguments: error type, message, cache folder."""

    def __str__(self) -> str:
        kind, message, folder = self.args
        return (
            f"a kernel cannot be built or loaded ({kind}: {message}). If Triton's cache is "
            f"damaged, delete {folder}"
        )

    def warn_once(self) -> str:
        """Warns once for each type of error, and gives the reason for a report."""
        if self.args[0] not in _warned_of:
            _warned_of.add(self.args[0])
            warnings.warn(f"ditfuse runs PyTorch instead: {self}", RuntimeWarning, stacklevel=2)
        return f"the kernel cannot be built or loaded ({self.args[0]})"
