"""Flags checked and given their types. A command line delivers `false` as text and `2024` as a number."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fas_monai.core.errors import InputError
from fas_monai.core.text import split_option

Result = TypeVar("Result")


def _path(value: Any) -> Path:
    if isinstance(value, (bool, list, tuple, dict)) or value == "":
        raise ValueError("a path is needed")
    return Path(str(value)).expanduser().resolve()


def _digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


ResolvedPath = Annotated[Path, BeforeValidator(_path)]
Values = Annotated[list[str], BeforeValidator(split_option)]
Count = Annotated[int, Field(strict=True, ge=1), BeforeValidator(_digits)]  # Strict, or True would be 1.
Seed = Annotated[int, Field(ge=0, lt=2**32)]


@dataclass(frozen=True)
class About:
    """What a flag says of itself, as in ``epochs: Annotated[int, About("Passes over the training split.")] = 8``.

    Attributes:
        help: whole sentences, for the tables of the docs.
        affects_model: whether another value trains another model, so that a run cannot continue with it.
        after_training: whether it acts only once the epochs are over, so that a run can continue with another value.
        private: whether its value may hold a path of this machine, so that an export leaves it out.
        default: the default in words, where it is no single value.
    """

    help: str
    affects_model: bool = True
    after_training: bool = False
    private: bool = False
    default: str = ""


# The flags that several commands share.
Encoding = Annotated[
    str | None, About("The encoding of a CSV file that is not UTF-8, UTF-16 or Windows-1252.", affects_model=False)
]
Device = Annotated[str | None, About("Where the network runs, such as cpu. By default CUDA, if there is one.")]
PatientColumn = Annotated[
    str | None,
    About(
        "The column of patient ids, if its name does not say so. With none, each row is a patient.",
        default="Found by its name",
    ),
]
PositiveLabels = Annotated[Values, About("The labels that count as positive, such as 2,3,4, if they are not 0 and 1.")]
NegativeLabels = Annotated[Values, About("The labels that count as negative, if the positive ones leave several.")]
UngradableLabels = Annotated[Values, About("More labels that mean ungradable. Their rows are left out and counted.")]
UnknownValues = Annotated[Values, About("More values that mean an unknown group, beside an empty cell, NA and -1.")]
KnownValues = Annotated[Values, About("Values that are groups though they look unknown, such as NA.")]
Replicates = Annotated[
    int,
    Field(ge=20, le=100_000),
    About("The number of bootstrap replicates and of permutations, from 20 to 100,000.", affects_model=False),
]
ResamplingSeed = Annotated[Seed, About("The seed of the bootstrap and of the permutations.")]


def resolved_path(text: str) -> Path:
    """For a command's arguments that are not in its options."""
    if not text:
        raise InputError("A path is needed, and an empty one was given.")
    return _path(text)


class Flags(BaseModel):
    """Refuses all the bad flags in one `InputError`."""

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="forbid", allow_inf_nan=False)

    # Required flags that a caller may leave out, since their values can come from somewhere else.
    found_elsewhere: ClassVar[tuple[str, ...]] = ()

    def __init__(self, **flags: Any) -> None:
        try:
            super().__init__(**flags)
        except ValidationError as error:
            faults = [
                (f"--{fault['loc'][0]} is {flags.get(str(fault['loc'][0]))!r}: " if fault["loc"] else "")
                + fault["msg"].removeprefix("Value error, ")
                for fault in error.errors()
            ]
            raise InputError("\n".join(dict.fromkeys(faults))) from None

    @classmethod
    def about(cls) -> dict[str, About]:
        """Each flag's description, by its name."""
        return {
            name: next((note for note in field.metadata if isinstance(note, About)), About(""))
            for name, field in cls.model_fields.items()
        }

    @classmethod
    def as_keywords(cls, function: Callable[..., Result]) -> Callable[..., Result]:
        """Decorate a function so that its `**keywords` are these flags, in its signature and under its `Args:`."""
        declared = inspect.signature(function)
        parameters = [
            parameter for parameter in declared.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD
        ]
        lines = [inspect.getdoc(function) or ""]
        for name, about in cls.about().items():
            if name not in declared.parameters:
                field, absent = cls.model_fields[name], None if name in cls.found_elsewhere else inspect.Parameter.empty
                default = absent if field.is_required() else field.get_default(call_default_factory=True)
                parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
                lines.append(f"    {name}: " + re.sub(r"\[([^]]+)]\([^)]+\.md[^)]*\)", r"\1", about.help))  # No links.
        signature = declared.replace(parameters=parameters)

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Result:
            signature.bind(*arguments, **keywords)
            return function(*arguments, **keywords)

        checked.__doc__ = "\n".join(lines)
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked
