"""The records that a run folder holds."""

from typing import Any

Row = dict[str, Any]


class Result(dict[str, Any]):
    """result.json. Its keys can also be read as attributes."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(key)
        return self[key]
