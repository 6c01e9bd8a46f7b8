"""What to sample. docs/sampling.md explains each option."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from diffusion.data.dataset import Data
from diffusion.errors import UserError

Finite = Annotated[float, Field(ge=0, allow_inf_nan=False)]
UNKNOWN_CLASS = "none"
_NEEDS = {
    "a masked model": ("temperature", "top_p", "order"),
    "a Gaussian model": ("sampler",),
    "a model of text": ("prompt", "template", "length"),
    "a model of images or vectors": ("known", "mask"),
    "a model that was trained with conditional=true": ("label", "guidance"),
}


@dataclass(frozen=True)
class SampleRequest:
    n: Annotated[int, Field(ge=1, le=10**7)] = 16
    seed: NonNegativeInt = 0
    batch_size: PositiveInt | None = None
    label: str | int | None = None
    guidance: Finite = 1.0
    temperature: Finite = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    order: Literal["random", "confidence"] = "random"
    sampler: Literal["ancestral", "ddim"] = "ancestral"
    prompt: str | None = None
    template: str | None = None
    length: PositiveInt | None = None
    known: Any = None  # an array or a file
    mask: Any = None
    animation: bool = False

    def _changed(self) -> list[str]:
        values = ((one.name, getattr(self, one.name), one.default) for one in fields(self))
        return [name for name, value, default in values if (value is not None if default is None else value != default)]

    def require_suits(self, form: Data, is_masked: bool) -> None:
        holds = is_masked, not is_masked, form.is_text, not form.is_text, bool(form.classes)
        for (need, options), is_met in zip(_NEEDS.items(), holds, strict=True):
            for name in [] if is_met else [name for name in self._changed() if name in options]:
                raise UserError(f"{name} needs {need}. Leave it out.")
        if self.prompt is not None and self.template is not None:
            raise UserError("Give prompt or template, not both. A template may begin with the prompt.")
        if (self.known is None) != (self.mask is None):
            raise UserError("Inpainting needs both known, the example, and mask, which is white or true where to fill.")

    def shortcuts(self, is_masked: bool) -> list[str]:
        """The options under which the samples are not those of the model whose bound is reported."""
        inexact = {"guidance", "temperature", "top_p", "order", "sampler"} | (set() if is_masked else {"known"})
        return [name for name in self._changed() if name in inexact] + ["label"] * (self.label == UNKNOWN_CLASS)
