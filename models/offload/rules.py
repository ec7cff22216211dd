"""Placement rules as the user writes them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

# Rule files stay the same with and without a GPU, so torch's names are only other spellings.
_SPELLINGS = {"cuda": "device", "cpu": "host"}
Side = Annotated[Literal["device", "host"], BeforeValidator(lambda name: _SPELLINGS.get(str(name), name))]
# 0-19, 8,9,10 or 0..3, where a class of characters has single digits and ranges of those.
_NUMBERS = re.compile(r"\d+ ?- ?\d{2,}|\d{2,} ?- ?\d|\d+\.\.+\d+|(?=.*[,| ]).*\d\d.*|[1-9]0|(\d)\1")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", serialize_by_alias=True)


class Match(_Strict):
    name: re.Pattern[str] | None = None
    kind: str | None = Field(None, alias="class")

    @field_validator("name", mode="before")
    @classmethod
    def _means_what_it_seems_to(cls, name: Any) -> Any:
        if isinstance(name, str):
            if not (name.isascii() and name.isprintable()):
                raise ValueError(f"{name!a} has a character that no module's name has. Put it in plain single quotes")
            for inside in re.findall(r"(?<!\\)\[\^?([\d,|. -]+)\]", name):
                if _NUMBERS.fullmatch(inside):
                    raise ValueError(
                        f"[{inside}] matches one character, not those numbers. For layers 0 to 19, write "
                        r"'^blk\.1?\d$', and for 8, 9 and 10 '^blk\.(8|9|10)$'"
                    )
        return name

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.name is None and self.kind is None:
            raise ValueError("give a name, a class or both")
        return self


class Replacement(_Strict):
    kind: str = Field(alias="class")
    kwargs: dict[str, Any] = {}


class Wish(_Strict):
    """What the user asks for a weight. None leaves it to the plan."""

    prefill_device: Side | None = None
    generate_device: Side | None = None
    resident: bool | None = None

    @property
    def on_host(self) -> bool:
        return "host" in (self.prefill_device, self.generate_device)

    @property
    def may_stay(self) -> bool:
        return self.resident is not False and not self.on_host


class Rule(Wish):
    match: Match
    replace: Replacement | None = None
    recursive: bool = True

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.resident and self.on_host:
            raise ValueError("a resident weight is computed on the device, not on the host")
        return self

    @property
    def wish(self) -> Wish | None:
        wish = Wish(prefill_device=self.prefill_device, generate_device=self.generate_device, resident=self.resident)
        return None if wish == Wish() and self.replace is not None else wish
