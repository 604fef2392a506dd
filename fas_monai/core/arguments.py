"""A command line, parsed by the signature and the docstring of a function. Every value stays text."""

import inspect
import re
import sys
from argparse import SUPPRESS, ArgumentParser
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from fas_monai.core.errors import InputError, nearest

_BOOLEANS = {"true", "t", "yes", "y", "on", "1", "false", "f", "no", "n", "off", "0"}  # As pydantic reads them.


def _parser(name: str, function: Callable[..., None]) -> ArgumentParser:
    summary, _, rest = (inspect.getdoc(function) or "").partition("\nArgs:\n")
    helps = dict(re.findall(r"(?m)^    (\w+): (.*(?:\n {5,}.*)*)", rest))
    parser = ArgumentParser(name, description=summary, allow_abbrev=False, argument_default=SUPPRESS)
    for key, parameter in inspect.signature(function).parameters.items():
        text, default = helps[key].replace("%", "%%"), parameter.default
        required = default is parameter.empty
        if not required and default not in (None, [], ()) and default is not False:
            text += f" The default is {str(default).lower() if default is True else default}."
        if parameter.kind is not parameter.KEYWORD_ONLY:
            parser.add_argument(key, metavar=key.upper(), nargs=None if required else "?", help=text)
        elif isinstance(default, bool):
            parser.add_argument(f"--{key}", nargs="?", const=True, metavar="true|false", help=text)
        else:
            parser.add_argument(f"--{key}", required=required, help=text)
    return parser


def _is_value(word: str, flag: str, switches: Collection[str]) -> bool:
    """A switch takes the next word only if that is true or false, so `--dry_run study.yaml` keeps its file."""
    return word != "-h" and flag != "help" and (flag not in switches or word.casefold() in _BOOLEANS)


def _tidy(words: Sequence[str], switches: Collection[str]) -> list[str]:
    """Each flag as `--a_b=value`. On its own, argparse would take a value such as -1,-9 for a flag."""
    tidy: list[str] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            tidy.append(f"--{flag.replace('-', '_')}{equals}{value}")
        elif tidy and re.fullmatch(r"--\w+", tidy[-1]) and _is_value(word, tidy[-1][2:], switches):
            tidy[-1] += f"={word}"
        else:
            tidy.append(word)
    return [f"{word}=true" if word.startswith("--") and word[2:] in switches else word for word in tidy]


def parse(name: str, function: Callable[..., None], words: Sequence[str]) -> dict[str, Any]:
    """The arguments that were given, by their names."""
    parameters = inspect.signature(function).parameters
    switches = [key for key, parameter in parameters.items() if isinstance(parameter.default, bool)]
    words, parser = _tidy(words, switches), _parser(name, function)
    flags = Counter(word.partition("=")[0][2:] for word in words if word.startswith("--"))
    if repeated := [flag for flag, times in flags.items() if times > 1]:
        raise InputError(f"--{repeated[0]} is given twice. Give it once, with commas between several values.")
    known = [*parameters, "help", ""]
    if unknown := [flag for flag in flags if flag not in known]:
        parser.print_usage(sys.stderr)
        raise InputError(f"{name} has no flag --{unknown[0]}.{nearest(unknown[0], known)}")
    return vars(parser.parse_args(words))
