from dataclasses import dataclass
from typing import Literal


@dataclass
class Check:
    name: str
    status: Literal['ok', 'warning', 'fault']
    detail: str
