"""`mini_transformer.model.registry`, which a stored variant may import or refer to."""

from mini_transformer.model.caller import FFNCaller as Caller  # noqa: F401
from mini_transformer.variants.registry import *  # noqa: F403
