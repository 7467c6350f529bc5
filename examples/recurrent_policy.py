"""A recurrent policy-gradient update in which episodes end anywhere inside the rollout.

Each episode shows a cue on its first step only, and pays 1 at every step on which the agent repeats it. `reset`
clears the state where an episode starts, so the update is one call rather than a Python loop over steps.
"""

import torch
from torch import nn
from torch.distributions import Categorical

import fastpose

CUES, ENVIRONMENTS, STEPS = 4, 32, 16
State = tuple[torch.Tensor, torch.Tensor] | None


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = fastpose.nn.LSTM(CUES, 32)
        self.head = nn.Linear(32, CUES)

    def forward(self, seen: torch.Tensor, starts: torch.Tensor, state: State) -> tuple[Categorical, State]:
        features, state = self.lstm(seen, state, reset=starts)
        return Categorical(logits=self.head(features)), state


def train(updates: int) -> float:
    policy = Policy()
    optimiser = torch.optim.Adam(policy.parameters(), lr=2e-2)
    cue = torch.zeros(1, ENVIRONMENTS, dtype=torch.long)
    state: State = None
    for _ in range(updates):
        state_before, rollout = state, []
        with torch.no_grad():
            for _ in range(STEPS):
                starts = (torch.rand(cue.shape) < 0.2) | (state is None)
                cue = torch.where(starts, torch.randint_like(cue, CUES), cue)
                seen = nn.functional.one_hot(cue, CUES).float() * starts[..., None]
                choice, state = policy(seen, starts, state)
                action = choice.sample()
                rollout.append((seen, starts, action, (action == cue).float()))

        seen, starts, action, reward = map(torch.cat, zip(*rollout, strict=True))
        choice, _ = policy(seen, starts, state_before)
        optimiser.zero_grad()
        (choice.log_prob(action) * (reward.mean() - reward)).mean().backward()
        optimiser.step()
    return reward.mean().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"reward per step {train(100):.2f} (guessing earns {1 / CUES})")
