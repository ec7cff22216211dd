class UserError(Exception):
    """A mistake that the user can put right. The message names the cause and the remedy, and needs no traceback."""


class RankLost(Exception):
    """Another rank has gone, and says why itself if it can."""
