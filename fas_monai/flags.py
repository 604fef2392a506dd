"""Flags checked and given their types. A command line delivers `false` as text and `2024` as a number."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from fas_monai.errors import InputError
from fas_monai.tables.columns import split_option
from fas_monai.tables.patient_patterns import check_pattern

Result = TypeVar("Result")


def _path(value: Any) -> Path:
    if isinstance(value, (bool, list, tuple, dict)) or value == "":
        raise ValueError("a path is needed")
    return Path(str(value)).expanduser().resolve()


def _digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


Place = Annotated[Path, BeforeValidator(_path)]
Values = Annotated[list[str], BeforeValidator(split_option)]
PatientPattern = Annotated[str, BeforeValidator(check_pattern)]
Replicates = Annotated[int, Field(ge=20, le=100_000)]
Count = Annotated[int, Field(strict=True, ge=1), BeforeValidator(_digits)]  # Strict, or True would be 1.
Seed = Annotated[int, Field(ge=0, lt=2**32)]


@dataclass(frozen=True)
class About:
    """What a flag says of itself, as in ``epochs: Annotated[int, About("Passes over the training split.")] = 8``.

    Attributes:
        help: whole sentences, for the tables of the docs.
        affects_model: whether another value trains another model, so that a run cannot continue with it.
        after_training: whether it acts only once the epochs are over, so that a run can continue with another value.
        private: whether its value may name a place on this machine, so that an export leaves it out.
        default: the default in words, where it is no single value.
    """

    help: str
    affects_model: bool = True
    after_training: bool = False
    private: bool = False
    default: str = ""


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
        own = inspect.signature(function)
        parameters = [parameter for parameter in own.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
        lines = [inspect.getdoc(function) or ""]
        for name, about in cls.about().items():
            if name not in own.parameters:
                field, absent = cls.model_fields[name], None if name in cls.found_elsewhere else inspect.Parameter.empty
                default = absent if field.is_required() else field.get_default(call_default_factory=True)
                parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
                lines.append(f"    {name}: {about.help}")
        signature = own.replace(parameters=parameters)

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Result:
            signature.bind(*arguments, **keywords)
            return function(*arguments, **keywords)

        checked.__doc__ = "\n".join(lines)
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked
