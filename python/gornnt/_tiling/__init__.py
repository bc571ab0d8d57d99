"""The tiled loss, which calls any joiner on tiles of cells."""
