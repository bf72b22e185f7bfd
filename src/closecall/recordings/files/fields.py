"""Typed access to JSON that nobody has vouched for."""

import re
from collections.abc import Collection
from typing import TypeVar

import torch

from closecall.recordings.files.container import Damage

T = TypeVar("T")

# Sizes and counts are 64-bit integers in torch.
_LIMIT = 2**63


class Fields:
    def __init__(self, data: object, where: str) -> None:
        if not isinstance(data, dict):
            raise Damage(f"{where} is not an object")
        self.data, self.where = data, where

    def wrong(self, name: str) -> Damage:
        return Damage(f"{name} of {self.where} is missing or wrong")

    def get(self, name: str, kind: type[T]) -> T:
        return self._checked(self.data.get(name), kind, name)

    def optional(self, name: str, kind: type[T]) -> T | None:
        return None if self.data.get(name) is None else self.get(name, kind)

    def number(self, name: str, below: int = _LIMIT) -> int:
        if not 0 <= (value := self.get(name, int)) < below:
            raise self.wrong(name)
        return value

    def optional_number(self, name: str, below: int) -> int | None:
        return None if self.data.get(name) is None else self.number(name, below)

    def numbers(self, name: str, below: int = _LIMIT) -> tuple[int, ...]:
        if not all(0 <= value < below for value in self.several(name, int)):
            raise self.wrong(name)
        return self.several(name, int)

    def several(self, name: str, kind: type[T]) -> tuple[T, ...]:
        return tuple(self._checked(item, kind, name) for item in self.get(name, list))

    def mapping(self, name: str, kind: type[T]) -> dict[str, T]:
        return {key: self._checked(item, kind, name) for key, item in self.get(name, dict).items()}

    def records(self, name: str) -> list["Fields"]:
        return [Fields(item, f"{name}[{i}]") for i, item in enumerate(self.get(name, list))]

    def choice(self, name: str, among: Collection[str]) -> str:
        if (value := self.get(name, str)) not in among:
            raise self.wrong(name)
        return value

    def hexadecimal(self, name: str, digits: int) -> str:
        if not re.fullmatch(f"[0-9a-f]{{{digits}}}", value := self.get(name, str)):
            raise self.wrong(name)
        return value

    def dtype(self, name: str) -> torch.dtype:
        if not isinstance(found := vars(torch).get(self.get(name, str)), torch.dtype):
            raise self.wrong(name)
        return found

    def _checked(self, value: object, kind: type[T], name: str) -> T:
        if type(value) is not kind:
            raise self.wrong(name)
        return value
