"""The errors that a user can act on. Each message says what is wrong, where, and how to fix it."""


class DsirError(Exception):
    """Bad data, or a run that cannot go on."""


class UsageError(DsirError, ValueError):
    """An option that is wrong whatever the data."""


class DataError(DsirError, ValueError):
    """Arrays that cannot be fitted. scikit-learn and its users expect a ValueError."""
