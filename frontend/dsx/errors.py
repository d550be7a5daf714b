"""What dsx raises."""


class Error(RuntimeError):
    """Something dsx cannot do. The message gives the cause and a remedy."""
