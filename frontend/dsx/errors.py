"""What dsx raises."""


class Error(RuntimeError):
    """Something dsx cannot do. The message gives the cause and a remedy."""


class CollectiveMismatchError(Error):
    """All ranks make the same call, but it has other collectives on some."""
