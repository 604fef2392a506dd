"""A command line, parsed by the signature and the docstring of a function. Every value stays text."""

import inspect
import re
import sys
from argparse import SUPPRESS, ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from fas_monai.errors import InputError, nearest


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


def _tidy(words: Sequence[str]) -> list[str]:
    """Each flag as `--a_b` or `--a_b=value`. On its own, argparse would take a value such as -1,-9 for a flag."""
    tidy: list[str] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            tidy.append(f"--{flag.replace('-', '_')}{equals}{value}")
        elif tidy and re.fullmatch(r"--\w+", tidy[-1]) and tidy[-1] != "--help" and word != "-h":
            tidy[-1] += f"={word}"
        else:
            tidy.append(word)
    return tidy


def parse(name: str, function: Callable[..., None], words: Sequence[str]) -> dict[str, Any]:
    """The arguments that were given, by their names."""
    words, parser = _tidy(words), _parser(name, function)
    flags = Counter(word.partition("=")[0][2:] for word in words if word.startswith("--"))
    if repeated := [flag for flag, times in flags.items() if times > 1]:
        raise InputError(f"--{repeated[0]} is given twice. Give it once, with commas between several values.")
    known = [*inspect.signature(function).parameters, "help", ""]
    if unknown := [flag for flag in flags if flag not in known]:
        parser.print_usage(sys.stderr)
        raise InputError(f"{name} has no flag --{unknown[0]}.{nearest(unknown[0], known)}")
    return vars(parser.parse_args(words))
