"""The one kind of error that commands show to people."""


class UserError(Exception):
    """An error that a user can fix. Commands print it without a traceback.

    The message names the thing, the cause and the remedy.
    """
