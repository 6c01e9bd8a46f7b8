"""Masked and Gaussian diffusion models, trained and scored on the exact ELBO."""

from pathlib import Path

__version__ = "0.1.0"

# A checkout keeps models/ and configs/ beside this package; an installed copy has them inside it.
_package = Path(__file__).resolve().parent
if not (_package / "models").is_dir():
    __path__.append(str(_package.parent))

from diffusion.draws import Draws
from diffusion.errors import UserError
from diffusion.terms import LossTerms

__all__ = ["Draws", "LossTerms", "UserError"]
