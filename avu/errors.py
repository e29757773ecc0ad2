"""The exceptions that avu raises on purpose. Each message is one line and names the cause."""


class AvuError(Exception):
    """Base class of every error that avu raises on purpose."""


class InputError(AvuError, ValueError):
    """A table, request, setting or stored file cannot be used. Nothing was changed."""


class ConvergenceError(AvuError):
    """A fit, an update or a training run did not reach a usable result."""


class ToleranceError(AvuError):
    """A request could not be served within its tolerance. Nothing was changed."""


class VerificationError(AvuError):
    """A log of receipts does not match its hashes or its model."""


class AvuWarning(UserWarning):
    """The work was done, but there is something that the user should know."""
