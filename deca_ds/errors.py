"""Errors that a user can act on. Each message names the cause and the remedy."""


class DecaError(Exception):
    """The command line prints these as one message, with no traceback."""

    #: Whether a `gather` raised it, so that every rank has it already.
    shared = False


class ConfigError(DecaError, ValueError):
    """A setting is unknown, out of range, or cannot be honoured."""


class DataError(DecaError, ValueError):
    """A data file is missing, unreadable or ambiguous."""


class DisagreementError(DecaError):
    """Clients differ in something that they must share."""


class LinkError(DecaError):
    """A neighbour is gone, silent, or out of step."""


class CheckpointError(DecaError):
    """A checkpoint cannot be written, or does not fit this run."""


class DivergedError(DecaError):
    """Training has ruined the model."""


class FinishedError(DecaError):
    """The other sites have finished the run without this one, and one of them serves its model."""
