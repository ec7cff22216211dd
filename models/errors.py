class UserError(Exception):
    """A mistake that the user can put right. The message names the cause and the remedy, and needs no traceback."""


class BadModelFile(UserError):
    """The fault is in the model, so it ends the run even where it shows while a single row is read."""


class RankLost(Exception):
    """Another rank has gone, and says why itself if it can."""
