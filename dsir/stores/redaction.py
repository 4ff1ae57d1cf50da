"""URLs without their passwords, tokens and signatures, for the files that people share."""

import re
from collections.abc import Container
from typing import Any

_REDACTED = "REDACTED"
# The first group of each is what stands before the secret.
_SECRETS = (
    re.compile(r"(https?://|://[^/?#:\s]*:)[^/?#\s]+(?=@)"),
    re.compile(r"(?i)([?&][\w-]*(?:auth|credential|key|password|secret|sig|token)[\w-]*=)[^&#=\s]+"),
)


def without_secrets(value: Any, keep: Container[str] = ()) -> Any:
    """Return a JSON value without any URL's login, or a token or a signature in its query.

    The values of the keys in `keep` stay as they are.
    """
    if isinstance(value, list):
        return [without_secrets(item, keep) for item in value]
    if isinstance(value, dict):
        return {
            without_secrets(key): item if key in keep else without_secrets(item, keep)
            for key, item in value.items()
        }
    for secret in _SECRETS if isinstance(value, str) and "://" in value else ():
        value = secret.sub(rf"\g<1>{_REDACTED}", value)
    return value
