"""Writing samples as they are made, so that memory does not grow with their number."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from diffusion.data.dataset import Data
from diffusion.sampling.generate import Generated
from diffusion.sampling.pictures import as_image, is_image, overview, save_animation, save_picture
from diffusion.support.storage import write_errors_explained, write_text

FORMAT_VERSION = 1
_OVERVIEW_VALUES = 2**22


def as_one_text(texts: Iterable[str], form: Data) -> str:
    """A line for each sample if the examples were lines, and else a rule between them."""
    return ("\n" if form.lengths else f"\n{'-' * 80}\n").join(texts) + "\n"


def write_samples(folder: Path, batches: Iterable[Generated], n: int, form: Data, as_array: bool) -> list[str]:
    """Returns the texts, if the samples are text."""
    texts: list[str] = []
    labels: list[str] = []
    shown: list[NDArray] = []
    done, array = 0, None
    for batch in batches:  # a request that is refused fails here, before the folder exists
        numbered = [(f"{number:0{max(len(str(n - 1)), 5)}}", one) for number, one in enumerate(batch.values, done)]
        with write_errors_explained(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if form.tokenizer is not None:
                texts += batch.values
                for name, text in numbered:
                    write_text(folder / "texts" / f"{name}.txt", text)
            elif is_image(form) and not as_array:
                (folder / "images").mkdir(exist_ok=True)
                for name, values in numbered:
                    as_image(values, form.levels or 0).save(folder / "images" / f"{name}.png")
            else:
                if array is None:
                    shape = (n, *batch.values.shape[1:])
                    array = np.lib.format.open_memmap(folder / "samples.npy", "w+", batch.values.dtype, shape)
                array[done : done + len(numbered)] = batch.values
                array.flush()
        if not form.is_text and sum(part.size for part in shown) < _OVERVIEW_VALUES:
            shown.append(batch.values)
        if batch.frames:
            save_animation(folder / "denoising.gif", batch.frames, form)
        done, labels = done + len(numbered), [*labels, *(batch.labels or ())]
    if texts:
        write_text(folder / "samples.txt", as_one_text(texts, form))
    if shown:
        save_picture(folder / "grid.png", overview(np.concatenate(shown), form))
    if labels:
        write_text(folder / "labels.txt", "\n".join(labels) + "\n")
    return texts
