"""The tiled loss, which calls any joiner on tiles of cells."""

from .loss import tiled_rnnt_loss

__all__ = ["tiled_rnnt_loss"]
