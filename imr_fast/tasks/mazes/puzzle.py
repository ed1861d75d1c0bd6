"""A user's own maze: to a model's input, as an image or as tokens, and its prediction back."""

import io
from dataclasses import dataclass

import numpy as np

from imr_fast.tasks.mazes import files as maze_files
from imr_fast.tasks.mazes import grids as mazes

# By token. The path is light, so that the picture reads back as the same maze.
_PALETTE = np.array(
    [(0, 0, 0), (0, 0, 0), (255, 255, 255), (0, 255, 0), (255, 0, 0), (130, 180, 255)], np.uint8
)


@dataclass
class MazePuzzle:
    maze: mazes.Maze

    def model_input(self) -> np.ndarray:
        return mazes.to_image(self.maze).astype(np.float32)

    def path(self, prediction: np.ndarray) -> np.ndarray:
        return mazes.cells_of(prediction)

    def text(self, prediction: np.ndarray | None = None) -> str:
        return maze_files.to_text(self.maze, None if prediction is None else self.path(prediction))

    drawing = text

    def png(self, prediction: np.ndarray) -> bytes:
        from PIL import Image

        cells = _PALETTE[mazes.to_tokens(self.maze, self.path(prediction))]
        scale, buffer = max(1, 600 // max(cells.shape)), io.BytesIO()
        Image.fromarray(cells.repeat(scale, 0).repeat(scale, 1)).save(buffer, "PNG")
        return buffer.getvalue()


@dataclass
class TokenPuzzle(MazePuzzle):
    side: int  # of the square grid that the model takes

    def model_input(self) -> np.ndarray:
        margins = [(0, self.side - size) for size in self.maze.open.shape]
        tokens = np.pad(mazes.to_tokens(self.maze), margins, constant_values=mazes.WALL)
        return tokens.astype(np.int64).ravel()

    def path(self, prediction: np.ndarray) -> np.ndarray:
        rows, columns = self.maze.open.shape
        return prediction.reshape(self.side, -1)[:rows, :columns] >= mazes.START
