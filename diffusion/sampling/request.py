"""What to sample. docs/sampling.md explains each option."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from diffusion.core.denoiser import accepts
from diffusion.core.errors import UserError
from diffusion.core.process import Process
from diffusion.data.dataset import Data
from diffusion.data.kind import kind_of

Finite = Annotated[float, Field(ge=0, allow_inf_nan=False)]
UNKNOWN_CLASS = "none"
_OF_THE_PROCESS = ("guidance", "temperature", "top_p", "order", "sampler")
_OF_THE_DATA = ("prompt", "prompts", "template", "length", "known", "mask")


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
    sampler: Literal["ancestral", "ddim", "dpm"] = "ancestral"
    prompt: str | None = None
    prompts: Annotated[list[str], Field(min_length=1)] | None = None  # they take turns
    template: str | None = None
    length: PositiveInt | None = None
    known: Any = None  # an array or a file
    mask: Any = None
    animation: bool = False
    conditions: dict[str, Any] | None = None  # arrays by name, with a row for each sample
    further: dict[str, Any] = field(default_factory=dict)  # options that only a user's own process takes

    def _changed(self, names: tuple[str, ...]) -> dict[str, Any]:
        values = ((one.name, getattr(self, one.name), one.default) for one in fields(self) if one.name in names)
        return {
            name: value for name, value, usual in values if (value is not None if usual is None else value != usual)
        }

    @property
    def process_options(self) -> dict[str, Any]:
        return self._changed(_OF_THE_PROCESS) | self.further

    @property
    def data_options(self) -> dict[str, Any]:
        return self._changed(_OF_THE_DATA)

    def require_suits(self, process: Process, form: Data) -> None:
        kind = kind_of(form)
        unsuited = [
            (name, f"a {process.family} model") for name in self.process_options if not accepts(process.sample, name)
        ]
        unsuited += [(name, f"a model of {kind.noun}") for name in self.data_options if name not in kind.options]
        if not form.classes:
            unsuited += [
                (name, "a model that was trained without conditional=true")
                for name in self._changed(("label", "guidance"))
            ]
        if unsuited:
            raise UserError("{} does not apply to {}. Leave it out.".format(*unsuited[0]))

    def shortcuts(self, process: Process) -> list[str]:
        """The options under which the samples are not those of the model whose bound is reported."""
        fixed = {} if process.fills_in_exactly else self._changed(("prompt", "prompts", "template", "known"))
        return [*self.process_options, *fixed, *(["label"] if self.label == UNKNOWN_CLASS else [])]
