"""Masked and Gaussian diffusion models, trained and scored on the exact ELBO."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# A checkout keeps models/ and configs/ beside this package; an installed copy has them inside it.
_package = Path(__file__).resolve().parent
if not (_package / "models").is_dir():
    __path__.append(str(_package.parent))

from diffusion.draws import Draws
from diffusion.errors import UserError
from diffusion.terms import LossTerms

if TYPE_CHECKING:
    from diffusion.trained.fit import Fit
    from diffusion.trained.loading import load, load_pretrained
    from diffusion.trained.model import Model
    from diffusion.trained.score import Score

__all__ = ["Draws", "Fit", "LossTerms", "Model", "Score", "UserError", "load", "load_pretrained"]
_ON_DEMAND = {"Fit": "fit", "Model": "model", "Score": "score", "load": "loading", "load_pretrained": "loading"}


def __getattr__(name: str) -> Any:
    """These need Lightning and Hydra, which the losses alone do not."""
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'diffusion' has no attribute {name!r}")
    return getattr(importlib.import_module(f"diffusion.trained.{_ON_DEMAND[name]}"), name)
