"""τ over a run: fixed, falling in a line, or learned."""

import math

import torch
from torch import Tensor, nn

from isotrope.training.config import LOWEST_TEMPERATURE, TrainConfig
from isotrope.training.schedule import Moment

_EPOCHS_OF_DESCENT = 10


class Temperature(nn.Module):
    def __init__(self, config: TrainConfig) -> None:
        super().__init__()
        self._start = config.temperature
        falls = config.temperature_schedule == "linear"
        self._end = config.final_temperature if falls else config.temperature
        learned = config.temperature_schedule == "learned"
        self.logarithm = nn.Parameter(torch.tensor(math.log(self._start))) if learned else None

    def forward(self, moment: Moment) -> Tensor | float:
        if self.logarithm is not None:
            self.logarithm.data.clamp_(min=math.log(LOWEST_TEMPERATURE))
            return self.logarithm.exp()
        share = min(1.0, max(moment.progress, moment.epochs_done / _EPOCHS_OF_DESCENT))
        return self._start + share * (self._end - self._start)

    @torch.no_grad()
    def value(self, moment: Moment) -> float:
        return float(self.forward(moment))
