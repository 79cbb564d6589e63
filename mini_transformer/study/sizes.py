"""The one family of sizes that `study.budget` chooses from. It runs from that of study=quick to 100M parameters."""

from operator import attrgetter
from typing import NamedTuple

from mini_transformer.config.schema import Config, Settings

SHAPES = [  # width, layers, heads, context, batch size, and the LR that the searches start around
    (64, 1, 4, 8, 128, 0.05),
    (64, 2, 4, 16, 64, 0.04),
    (64, 3, 4, 32, 32, 0.03),
    (80, 3, 4, 32, 64, 0.03),
    (96, 3, 4, 64, 32, 0.025),
    (128, 3, 4, 64, 64, 0.02),
    (144, 4, 4, 128, 32, 0.016),
    (192, 4, 6, 128, 64, 0.014),
    (224, 5, 7, 128, 128, 0.012),
    (256, 6, 8, 256, 64, 0.01),
    (320, 7, 5, 256, 128, 0.008),
    (384, 8, 6, 512, 64, 0.007),
    (448, 9, 7, 512, 128, 0.006),
    (512, 11, 8, 512, 128, 0.005),
    (640, 12, 10, 1024, 128, 0.004),
    (832, 12, 13, 1024, 256, 0.003),
]
# Each shape comes in three lengths, and the next shape starts at the tokens of the longest.
FIRST_TOKENS, GROWTH = 110 * 1024, 1.355
MICRO_BATCH_TOKENS = 16_384  # so that the largest shapes fit in a GPU's memory
SIZE_KEYS = ("model.d_model", "model.n_layers", "model.n_heads", "model.context", "train.batch_size", "train.steps")


class Size(NamedTuple):
    """Its first fields are the values of SIZE_KEYS."""

    width: int
    layers: int
    heads: int
    context: int
    batch_size: int
    steps: int
    lr: float

    @property
    def settings(self) -> Settings:
        settings: Settings = dict(zip(SIZE_KEYS, self))
        if self.batch_size * self.context > MICRO_BATCH_TOKENS:
            settings["train.micro_batch_size"] = MICRO_BATCH_TOKENS // self.context
        return settings

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_size * self.context

    @property
    def cost(self) -> int:
        """In proportion to a run's FLOPs, with plain FFNs and a vocabulary of 512."""
        return self.tokens * self.width * (self.layers * (12 * self.width + 2 * self.context) + 512)


def _sizes() -> list[Size]:
    sizes = []
    for row, (width, layers, heads, context, batch_size, lr) in enumerate(SHAPES):
        for length in range(3):
            steps = FIRST_TOKENS * GROWTH ** (2 * row + length) / (batch_size * context)
            sizes.append(Size(width, layers, heads, context, batch_size, round(steps / 10) * 10, lr))
    return sizes


SIZES = _sizes()


def size_of(config: Config) -> Size | None:
    """Returns the member of the family that has the config's size, if there is one."""
    values = attrgetter(*SIZE_KEYS)(config)
    return next((size for size in SIZES if size[: len(values)] == values), None)
