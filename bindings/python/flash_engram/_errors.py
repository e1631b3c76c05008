"""The exceptions that have no built-in counterpart."""


class CheckpointError(RuntimeError):
    """A file that cannot be used as a checkpoint."""

    __module__ = "flash_engram"


class DeviceError(RuntimeError):
    """A device that is missing or has failed."""

    __module__ = "flash_engram"
