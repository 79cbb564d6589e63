"""`mini_transformer.model.accounting`, which released notebooks import."""

from mini_transformer.fairness.accounting import *  # noqa: F403
from mini_transformer.fairness.accounting import build_on_meta as sketch  # noqa: F401
