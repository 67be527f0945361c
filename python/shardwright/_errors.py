"""The exceptions. Their text is what the command prints after `error: `."""


class ShardwrightError(Exception):
    """The input may be right, but the work failed, as a download or a write can. The base of the others."""

    __module__ = "shardwright"


class BadInputError(ShardwrightError, ValueError):
    """A model, file, hint or option is wrong or unsupported, or options conflict."""

    __module__ = "shardwright"


class NoFitError(ShardwrightError):
    """No plan fits the memory budget."""

    __module__ = "shardwright"


def refusal(cause: str, way_out: str) -> BadInputError:
    return BadInputError(f"{cause}\n  help: {way_out}")
