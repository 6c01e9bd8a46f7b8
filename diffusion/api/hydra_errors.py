"""Hydra's complaints about a command, in plain words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from diffusion.core.errors import UserError, did_you_mean, first_line
from diffusion.runs.config import shipped_keys, suggest_key


def _explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        options = [option for option in error.options or () if option]
        choices = f" Choose from: {', '.join(options)}." if options else ""
        return f"Unknown {group or 'config'} '{name}'.{did_you_mean(name, options)}{choices}"
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read the argument {error.override}. Write key=value, and quote a value like this: \"key='a b'\"."
        )
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} has no default. Give it with {error.full_key}=VALUE."
    if unknown := re.match(r"Could not override '([^']+)'", text):
        if (key := unknown[1]) in shipped_keys():
            return f"{key} is a key of other configs, and not of this one. See its keys with --cfg job."
        return f"Unknown key {key}.{suggest_key(key, shipped_keys())} See them all with --cfg job."
    if "Ambiguous value" in text:
        return f"{first_line(error)}. To sweep over the values, add -m; for a list, write [a,b]."
    return " ".join(text.split())


@contextmanager
def as_user_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, MissingConfigException, OmegaConfBaseException, YAMLError) as error:
        raise UserError(_explain(error)) from error
