"""An environment in TRL's protocol. It imports nothing of whyrl's, and works as TRL's `environment_factory` too."""

import random


class Thermostat:
    def reset(self, **row: object) -> str:
        self.degrees, self.change = 0, random.choice([-1, 1]) * random.randint(1, 9)
        return f"Make it {abs(self.change)} degrees {'warmer' if self.change > 0 else 'colder'}."

    def turn(self, degrees: int) -> str:
        """Turns the thermostat.

        Args:
            degrees: The change, which is negative to cool.
        """
        self.degrees += degrees
        return f"Changed by {self.degrees}."

    def get_reward(self) -> float:
        return float(self.degrees == self.change)
