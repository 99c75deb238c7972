"""Notices that a policy ignores its env's action mask."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from .errors import notice


class MaskWatch:
    """Is shown an env's actions, and says in one line when the first illegal one is taken."""

    def __init__(self, actions: Any) -> None:
        self.actions = actions
        self.is_done = not isinstance(actions, Discrete)

    def see(self, observation: Any, info: dict, action: Any) -> None:
        """Note an action that is taken after this observation and info, either of which may hold the mask."""
        mask: Any = info.get("action_mask")
        if isinstance(observation, Mapping):
            mask = observation.get("action_mask", mask)
        if np.shape(mask) != (self.actions.n,):  # then this env has none that we can read
            self.is_done = True
        elif not mask[action - self.actions.start]:
            notice('the policy ignores the env\'s action_mask. See "Action masks" in docs/recipes.md.')
            self.is_done = True
