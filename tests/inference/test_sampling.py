import pytest
import torch
import transformers

from inference.engine.decoding import generate, score
from inference.engine.sampling import distribution, sampler

pytestmark = [pytest.mark.devices(1, memory="2GiB"), pytest.mark.model(needs={"generate"})]


@pytest.fixture
def logits(llm, prompts):
    """One row for each token of a real sentence, from near certain to wide open."""
    return score(llm, prompts[1][:1], prompts[1][1:])


@pytest.mark.core_model
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(0.5, None, None), (1.0, 5, None), (0.7, 40, 0.8)]
)
def test_the_distribution_equals_transformers(logits, temperature, top_k, top_p):
    expected = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    if top_k:
        expected = transformers.TopKLogitsWarper(top_k)(None, expected)
    if top_p:
        expected = transformers.TopPLogitsWarper(top_p)(None, expected)

    actual = distribution(logits, temperature, top_k, top_p)

    torch.testing.assert_close(actual, expected.softmax(-1), atol=1e-5, rtol=1e-3)


@pytest.mark.core_model
def test_the_seed_decides_the_answer(llm, prompts):
    first, again, other = (generate(llm, prompts, 8, sampler(seed)) for seed in (1, 1, 2))

    assert first == again
    assert first != other


@pytest.mark.core_model
@pytest.mark.parametrize("settings", [{"top_k": 1}, {"top_p": 1e-6}], ids=["top_k", "top_p"])
def test_one_candidate_is_greedy_decoding(llm, prompts, settings):
    assert generate(llm, prompts, 8, sampler(0, **settings)) == generate(llm, prompts, 8)


@pytest.mark.advanced_model
def test_draws_follow_the_distribution(logits):
    draws = 20_000
    likeliest = logits[0].topk(10).values

    tokens = sampler(0, temperature=0.7)(likeliest.expand(draws, -1))

    # 0.02 is more than five standard errors.
    seen = tokens.bincount(minlength=10) / draws
    torch.testing.assert_close(seen, (likeliest / 0.7).softmax(-1), atol=0.02, rtol=0)
