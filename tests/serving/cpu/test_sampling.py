import pytest
import torch

from serving.cpu.sampling import Sampler


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [5, 3, 2]),
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"temperature": 0}, [1, 0, 0]),
        ({"top_p": 0.7}, [5, 3, 0]),
        ({"top_k": 2}, [5, 3, 0]),
        ({"min_p": 0.5}, [5, 3, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    draws = 20_000
    scores = torch.tensor([0.5, 0.3, 0.2]).log().repeat(draws, 1)
    counts = Sampler(**options, seed=0).perturb(scores).argmax(dim=1).bincount(minlength=3)
    assert (counts / draws).tolist() == pytest.approx(
        [weight / sum(weights) for weight in weights], abs=0.015
    )


def test_a_repetition_penalty_covers_the_prompt_and_what_was_drawn():
    sampler, scores = Sampler(0, repetition_penalty=2, prompt_ids=[0]), torch.tensor([[4.0, 3.0, 2.5]])
    assert [int(sampler.perturb(scores).argmax()) for _ in range(3)] == [1, 2, 0]
