"""A PettingZoo environment of your own, in which two agents with different spaces must invent a language."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

import briskrl

DOORS = 3


class Doors(ParallelEnv):
    """The guide sees which door hides the prize, and says a word. The seeker then hears it, and opens a door."""

    possible_agents = ("guide", "seeker")

    def observation_space(self, name):
        return spaces.Discrete(DOORS if name == "guide" else DOORS + 1)  # The last word is silence.

    def action_space(self, name):
        return spaces.Discrete(DOORS)

    def state(self):
        """What the critics see besides their agent's observation."""
        return np.eye(DOORS, dtype=np.float32)[self.prize]

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.prize, self.spoken = list(self.possible_agents), self.rng.integers(DOORS), False
        return {"guide": self.prize, "seeker": DOORS}, {name: {} for name in self.agents}

    def step(self, actions):
        over, self.spoken = self.spoken, True
        reward = float(over and actions["seeker"] == self.prize)
        observations = {"guide": self.prize, "seeker": actions["guide"]}
        rewards, terminations, truncations = (dict.fromkeys(self.agents, x) for x in (reward, over, False))
        infos, self.agents = {name: {} for name in self.agents}, [] if over else self.agents
        return observations, rewards, terminations, truncations, infos


if __name__ == "__main__":
    print("Random:", briskrl.evaluate(None, Doors, workers=0))
    agent = briskrl.train("ppo", Doors, steps=12_000, workers=0, lr=3e-3)
    print("Trained:", briskrl.evaluate(agent, Doors, workers=0))
    for prize in range(DOORS):
        word = agent.act({"guide": prize})["guide"]
        print(
            f"For door {prize} the guide says {word}, and the seeker opens {agent.act({'seeker': word})['seeker']}."
        )
