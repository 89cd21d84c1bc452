"""The errors that users see. Each message names the cause and, where there is one, the fix."""


class FusionsplitError(Exception):
    exit_code = 1


class BadInput(FusionsplitError):
    """The model, shapes, options or output path cannot be used as given."""

    exit_code = 2


class Unavailable(FusionsplitError):
    """This environment cannot do the job: a package, the GPU, memory or disk space is missing."""

    exit_code = 3
