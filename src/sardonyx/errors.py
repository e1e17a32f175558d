"""The errors that Sardonyx raises on purpose."""


class Error(Exception):
    """Base of every error raised on purpose."""


class ModelError(Error, ValueError):
    """The model cannot be read, or breaks the rules of ONNX."""


class UnsupportedError(Error, NotImplementedError):
    """The model may be valid, but asks for something that Sardonyx does not have."""


class InputError(Error, ValueError):
    """An argument or a fed value is missing or does not fit."""


class ShapeError(Error, ValueError):
    """Types or shapes contradict each other, so no run could succeed."""


class RunError(Error, RuntimeError):
    """A node failed on the values that it was given."""


class LimitError(RunError):
    """The model or the run needs more than `Limits` allow, or than the machine has."""


class TimeLimitError(RunError):
    """The run was stopped because its `timeout` had passed."""


class GradientError(Error, ValueError):
    """A gradient was asked for where none exists."""


class WriteError(Error, OSError):
    """A file could not be written. Whatever was there before is intact."""
