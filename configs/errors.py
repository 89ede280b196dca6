"""The errors that the command line shows without a traceback."""

import errno

_OF_PATHS = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


class UserError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""


def explain(error: BaseException) -> str | None:
    """The message for an error that the user can fix; None for one that is our fault."""
    if isinstance(error, UserError):
        return str(error)
    text = str(error)
    # A loader's worker, and safetensors, pass on only the text of the error that they met.
    if "No space left on device" in text or "Disk quota exceeded" in text:
        return "The disk is full. Free some space and run the same command: finished work is kept."
    if isinstance(error, OSError) and error.errno in _OF_PATHS:
        return f"Cannot use {error.filename!s:.400}: {str(error.strerror).lower()}."
    if type(error).__name__ == "OutOfMemoryError":
        return (
            "The GPU is out of memory. Lower trainer.batch_size, or set "
            "trainer.gradient_checkpointing=true; neither changes the result."
        )
    if type(error).__name__ in ("BackendCompilerFailed", "InductorError", "TritonMissing"):
        return (
            f"torch.compile failed: {text.strip().splitlines()[0]}\nIt needs a C compiler on each "
            "node. Or set trainer.compile=false, which changes only the speed."
        )
    return None
