"""diffusion-sample run=RUN | pretrained=NAME [n=16] [steps=N] [prompt=TEXT] [out=DIR] [key=value ...]

By default, samples of exactly the model whose bound is reported. docs/sampling.md explains each key.
"""

import itertools
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from diffusion.cli.options import (
    CHAIN_KEYS,
    LOADING_KEYS,
    Options,
    chain_changes,
    open_model,
    output_folder,
    run_command,
    typed,
)
from diffusion.core.errors import UserError, printable

if TYPE_CHECKING:
    from diffusion.api.model import Model
    from diffusion.sampling.request import SampleRequest

REQUEST_KEYS = {
    "n": "how many samples (default 16)",
    "seed": "default 0",
    "batch_size": "changes memory and speed, and not the samples",
    "animation": "true also writes denoising.gif",
    "label": "conditional models: a class, or none; by default the classes take turns",
    "guidance": "conditional models: 1 (default) is the model, and more exaggerates the class",
    "prompt": "text: what each sample begins with",
    "template": "text: fixed text around gaps, written <mask> or <mask:N>",
    "length": "text: tokens in a sample",
    "known": "images and vectors: a picture or .npy to inpaint",
    "mask": "with known: a picture or .npy that is white, or true, where to fill in",
    "temperature": "masked: default 1",
    "top_p": "masked: default 1",
    "order": "masked: random (default) or confidence",
    "sampler": "Gaussian: ancestral (default), ddim, or dpm, which is of the second order",
}
KEYS = {
    **LOADING_KEYS,
    "out": "a new folder for the samples",
    **REQUEST_KEYS,
    "prompts": (
        "text: a file of prompts, one a line or a record. It gives answers.jsonl, with n answers to each (default 1)"
    ),
    "answers": "with prompts: a file of the expected answers, if the records do not hold them",
    "prompt_field": "with prompts: the field of a prompt, by default the run's or else prompt",
    "field": "with prompts: the field of an answer, by default the run's or else answer",
    "format": "images: png (default) or npy",
    "judge": "text: a causal language model for generative perplexity, such as distilbert/distilgpt2",
    **CHAIN_KEYS,
}
_PRINTED_SAMPLES = 4


def _answer(options: Options, model: "Model", folder: Path) -> None:
    from diffusion.sampling.answers import exact_match_metrics
    from diffusion.sampling.prompt_files import read_texts, write_answers

    own = model.blueprint.config["data"]
    prompt_field = options.get("prompt_field") or own.get("prompt_field") or "prompt"
    field = options.get("field") or (own.get("prompt_field") and own.get("field")) or "answer"
    if unsuited := sorted(options.keys() & {"judge", "format", "animation"}):
        raise UserError(f"{unsuited[0]} does not apply to a file of prompts. Leave it out.")
    if not (prompts := read_texts("prompts", options["prompts"], prompt_field, "prompt_field")):
        raise UserError(f"prompts={options['prompts']} holds no prompt.")
    is_optional = not options.keys() & {"answers", "field"}
    expected = read_texts("answers", options.get("answers", options["prompts"]), field, "field", is_optional)
    if expected is not None and len(expected) != len(prompts):
        raise UserError(f"There are {len(prompts):,} prompts and {len(expected):,} answers. Give one answer for each.")
    given = {key: value for key, value in options.items() if key in REQUEST_KEYS}
    request = model.sample_request(given | {"prompts": prompts, "n": typed(options, n=int).get("n", 1) * len(prompts)})
    batches = model.generate(request)
    batches = itertools.chain([next(batches)], batches)  # a prompt that is refused fails before the folder exists
    rows = write_answers(folder / "answers.jsonl", batches, prompts, expected)
    metrics: dict[str, Any] = {}
    if expected is not None:  # a prompt counts once, since the answers to it are not independent
        shares = [
            statistics.fmean(row["correct"] for row in rows[number :: len(prompts)]) for number in range(len(prompts))
        ]
        metrics = exact_match_metrics(shares, "samples")
    _write_summary(folder, model, replace(request, prompts=None), metrics | {"prompts": options["prompts"]})
    if metrics:
        print(f"Exact match: {metrics['samples/exact_match']:.1%} ± {metrics['samples/exact_match_se']:.1%}.")
    print(f"{len(rows):,} answer(s): {folder / 'answers.jsonl'}")


def _write_summary(folder: Path, model: "Model", request: "SampleRequest", further: dict[str, Any]) -> None:
    from diffusion.sampling.files import FORMAT_VERSION
    from diffusion.support.storage import write_json

    used = {"request": asdict(request), "shortcuts": (shortcuts := request.shortcuts(model.loss))}
    write_json(folder / "summary.json", further | model.settings() | used | {"format_version": FORMAT_VERSION})
    if shortcuts:
        print(f"With {' and '.join(shortcuts)} set, these are not samples of the model whose bound is reported.")


def sample(options: Options) -> None:
    from diffusion.data.kind import kind_of
    from diffusion.data.tokens.kind import Tokens
    from diffusion.sampling.files import write_samples
    from diffusion.sampling.quality import Judge

    folder, changes = output_folder(options, "samples"), chain_changes(options)
    as_array = typed(options, format=Literal["png", "npy"]).get("format") == "npy"
    model = open_model(options).using(**changes)
    if "prompts" in options:
        _answer(options, model, folder)
        return
    if unsuited := sorted(options.keys() & {"answers", "prompt_field", "field"}):
        raise UserError(f"{unsuited[0]} goes with prompts=FILE. Give that, or leave it out.")
    request = model.sample_request({key: value for key, value in options.items() if key in REQUEST_KEYS})
    form = model.blueprint.form
    if form.tokenizer is None and "judge" in options:
        raise UserError("judge scores text, and this model's samples are not text. Leave it out.")
    if form.tokenizer is not None and "format" in options:
        raise UserError("format is for images, and text is always written as .txt. Leave it out.")
    judge = Judge(options["judge"], model.device) if "judge" in options else None

    samples = write_samples(folder, model.generate(request), request.n, kind_of(form), as_array)
    metrics = judge.metrics(samples) if judge else {}
    if form.tokenizer is not None:
        shown = Tokens(form).as_one_text(samples[:_PRINTED_SAMPLES])
        print(printable(shown))
    if metrics:
        from diffusion.report.text import number

        perplexity, entropy = metrics["samples/generative_perplexity"], metrics["samples/entropy"]
        print(
            f"Generative perplexity {number(perplexity, 1)} at an entropy of {entropy:.2f} nats, by {options['judge']}."
        )
    _write_summary(folder, model, request, metrics | {"judge": options.get("judge")})
    print(f"{request.n:,} sample(s): {folder}")


def main() -> None:
    run_command(__doc__, KEYS, sample)
