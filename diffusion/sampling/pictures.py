"""Samples as pictures: one image, a grid, a scatter of vectors, or text with its masks."""

import io
import itertools
import math
import textwrap
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from diffusion.data.dataset import Data
from diffusion.support.storage import replacing

GRID_SAMPLES = 100
_MASK_COLOUR, _GROUND = (70, 110, 190), (255, 255, 255)
_TEXT_SAMPLES, _TEXT_COLUMNS, _TEXT_LINES = 4, 80, 8


def is_image(form: Data) -> bool:
    return form.levels is not None and not form.is_text and len(form.shape) == 3 and form.shape[0] in (1, 3)


def as_image(values: NDArray, levels: int) -> Image.Image:
    """From (channels, height, width). Masks, which are NaN, are blue."""
    masked = np.isnan(values).any(0)
    pixels = np.rint(np.nan_to_num(values) * (255 / (levels - 1))).astype(np.uint8).transpose(1, 2, 0)
    if masked.any():
        return Image.fromarray(np.where(masked[..., None], np.array(_MASK_COLOUR, np.uint8), pixels))
    return Image.fromarray(pixels[..., 0] if len(values) == 1 else pixels)


def overview(values: NDArray, form: Data, span: NDArray | None = None) -> Image.Image:
    """A grid of images, or a scatter of the first two dimensions. `span` holds the samples that set the scale."""
    span = values if span is None else span
    if form.is_text:
        return _text_page(values, form)
    if len(form.shape) != 3:
        return _scatter(values.reshape(len(values), -1), span.reshape(len(span), -1))
    values, levels = values[:GRID_SAMPLES, : 3 if form.shape[0] == 3 else 1], form.levels
    if levels is None:
        values, levels = ((values - span.min()) / (np.ptp(span) or 1) * 255).clip(0, 255), 256
    classes = len(form.classes)
    return _grid([as_image(one, levels) for one in values], classes if 1 < classes <= min(len(values), 16) else None)


def _grid(images: list[Image.Image], columns: int | None) -> Image.Image:
    columns = columns or math.ceil(math.sqrt(len(images)))
    zoom, gap = max(64 // max(images[0].size), 1), 8
    width, height = (side * zoom for side in images[0].size)
    size = columns * (width + gap) + gap, math.ceil(len(images) / columns) * (height + gap) + gap
    sheet = Image.new("RGB", size, _GROUND)
    for number, image in enumerate(images):
        row, column = divmod(number, columns)
        corner = gap + column * (width + gap), gap + row * (height + gap)
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), corner)
    return sheet


def _scatter(points: NDArray, span: NDArray) -> Image.Image:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(4, 4), layout="constrained")
    axes = figure.subplots()
    if points.shape[1] == 1:
        axes.hist(points[np.isfinite(points)], bins=30, range=(span.min(), span.max()))
        axes.set(xlabel="value", ylabel="samples")
    else:
        axes.scatter(*span[:, :2].T, alpha=0)
        axes.set(xlabel="dimension 0", ylabel="dimension 1", xlim=axes.get_xlim(), ylim=axes.get_ylim())
        axes.scatter(points[:, 0], points[:, 1], s=10, color="C0")
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=100)
    return Image.open(file).convert("RGB")


def _text_page(rows: NDArray, form: Data) -> Image.Image:
    from matplotlib.font_manager import findfont  # matplotlib ships a monospace font

    def decode(ids: NDArray) -> str:
        return form.tokenizer.decode(ids) if form.tokenizer else "".join(f"{token} " for token in ids)

    rows, font = rows[:_TEXT_SAMPLES], ImageFont.truetype(findfont("DejaVu Sans Mono"), 14)
    height = min(math.ceil(rows.shape[1] * (1 if (form.levels or 0) <= 256 else 5) / _TEXT_COLUMNS), _TEXT_LINES)
    page = Image.new("RGB", (round(font.getlength("x" * (_TEXT_COLUMNS + 2))), 18 * len(rows) * (height + 1)), _GROUND)
    for number, row in enumerate(rows):
        runs = ((is_mask, np.array(list(run))) for is_mask, run in itertools.groupby(row[row != -1], np.isnan))
        text = "".join("·" * len(run) if is_mask else decode(run.astype(np.int64)) for is_mask, run in runs)
        lines = textwrap.wrap(text.replace("\n", "↵"), _TEXT_COLUMNS, drop_whitespace=False, break_on_hyphens=False)
        for place, line in enumerate(lines[:height]):
            ImageDraw.Draw(page).text((8, 9 + 18 * (number * (height + 1) + place)), line, "black", font)
    return page


def save_picture(path: Path, image: Image.Image) -> None:
    with replacing(path) as file:
        image.save(file, "PNG")


def save_animation(path: Path, frames: list[NDArray], form: Data) -> None:
    first, *rest = (overview(frame, form, span=frames[-1]) for frame in frames)
    with replacing(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=[100] * len(rest) + [2000], loop=0)
