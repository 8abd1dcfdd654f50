"""The small values that rules are made of. Each reads and prints itself as users type it."""

import re
from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Span:
    """A range of indexes on one axis, such as `1700:2300` or `:`."""

    start: int | None
    stop: int | None

    @classmethod
    def parse(cls, text: str) -> Self:
        ends = re.fullmatch(r"(-?\d{1,18})?:(-?\d{1,18})?", text)
        if ends is None:
            raise ValueError(text)
        return cls(*(None if end is None else int(end) for end in ends.groups()))

    def __str__(self) -> str:
        return ":".join("" if end is None else str(end) for end in (self.start, self.stop))


@dataclass(frozen=True)
class Edge:
    """The length of a case's shortest or longest edge, such as `min=256`."""

    end: Literal["min", "max"]
    length: int

    @classmethod
    def parse(cls, text: str) -> Self:
        end, length = text.lower().split("=")
        if end.strip() not in ("min", "max") or not 1 <= int(length) < 2**31:
            raise ValueError(text)
        return cls("min" if end.strip() == "min" else "max", int(length))

    def __str__(self) -> str:
        return f"{self.end}={self.length}"


@dataclass(frozen=True)
class Condition:
    """A value that a DICOM tag must have, such as `Modality=CT`."""

    tag: str
    value: str

    def __str__(self) -> str:
        return f"{self.tag}={self.value}"


@dataclass(frozen=True)
class ClassChoice:
    """A class that the user named: `liver`, `liver=1` or `crown=#00ff00`."""

    name: str
    number: int | None = None
    colour: int | None = None
    """As 0xRRGGBB."""

    @classmethod
    def parse(cls, text: str) -> Self:
        if coloured := re.fullmatch(r"(.+?)\s*=\s*#([0-9a-f]{6}|[0-9a-f]{3})", text, re.I):
            name, digits = coloured.groups()
            digits = digits if len(digits) == 6 else re.sub("(.)", r"\1\1", digits)
            return cls(name, colour=int(digits, 16))
        if re.search(r"=\s*#", text):
            raise ValueError(text)
        numbered = re.fullmatch(r"(.*?)\s*=\s*(\d{1,18})", text)
        return cls(numbered[1], int(numbered[2])) if numbered else cls(text)

    def __str__(self) -> str:
        if self.colour is not None:
            return f"{self.name}=#{self.colour:06x}"
        return self.name if self.number is None else f"{self.name}={self.number}"
