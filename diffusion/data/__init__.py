"""Data sources. Each returns a `Data`, which either family can train on."""

from diffusion.data.dataset import Batch, Data, Split
from diffusion.data.examples import from_arrays
from diffusion.data.image_source import digits, images
from diffusion.data.text_source import text

__all__ = ["Batch", "Data", "Split", "digits", "from_arrays", "images", "text"]
