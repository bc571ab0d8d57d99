"""Release 0.2.0 pickled tiled_rnnt_loss under this module's name, in any model that held the function."""

from ._tiling.loss import tiled_rnnt_loss

__all__ = ["tiled_rnnt_loss"]
