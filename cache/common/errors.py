class UserError(Exception):
    """A request, option or file is invalid. The message names the cause, and is shown without a traceback."""
