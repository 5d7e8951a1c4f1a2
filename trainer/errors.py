"""A job ends badly by an InputError or a RunError, which the command line turns into exit status 2 and 1."""


class InputError(ValueError):
    """The input was refused. The message gives the rule, the value and the remedy."""


class RunError(RuntimeError):
    """The input was accepted, but the run failed."""


class NotFinite(RunError):
    """A step was not applied. Every rank raises it at once."""


def one_line(error: BaseException) -> str:
    """Shortens a library's error to fit in one message of ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__
