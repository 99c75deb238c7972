"""What a flag needs only sometimes. common.py calls on these modules, and they never import it."""

import sys
from typing import Any


def require(condition: Any, message: str) -> None:
    """Refuse the user's input unless the condition holds. common.py reports a ValueError as one message."""
    if not condition:
        raise ValueError(message)


def notice(message: str) -> None:
    print(f"note: {message}", file=sys.stderr)
