import pytest

from inference.engine.decoding import generate
from inference.engine.ngram import ngram_drafter
from inference.engine.speculation import speculate

needs_model = pytest.mark.model(needs={"generate"})
pytestmark = pytest.mark.devices(1, memory="2GiB")


@needs_model
@pytest.mark.parametrize(
    "depth",
    [
        pytest.param(4, marks=pytest.mark.core_model),
        pytest.param(1, marks=pytest.mark.advanced_model),
        pytest.param(8, marks=pytest.mark.advanced_model),
    ],
)
def test_output_equals_greedy_decoding(llm, prompts, depth):
    runs = [speculate(llm, prompt, 40, ngram_drafter(depth)) for prompt in prompts]

    assert [answer for answer, _ in runs] == generate(llm, prompts, 40)
    # A drafter that never guesses right would pass the check above.
    assert sum(sum(accepted) for _, accepted in runs) >= 20


@needs_model
@pytest.mark.core_model
def test_right_guesses_save_forward_passes(llm, prompts):
    [expected] = generate(llm, prompts[:1], 16)
    text = prompts[0] + expected

    answer, accepted = speculate(llm, prompts[0], 16, lambda tokens, _: text[len(tokens) :][:4])

    assert answer == expected
    assert accepted == [0, 4, 4, 4]  # the first pass only reads the prompt


@needs_model
@pytest.mark.core_model
def test_wrong_guesses_change_nothing(llm, tokenizer, prompts):
    nonsense = tokenizer.encode(" zebra quartz")

    answer, accepted = speculate(llm, prompts[0], 16, lambda tokens, _: nonsense)

    assert [answer] == generate(llm, prompts[:1], 16)
    assert not any(accepted)


@pytest.mark.core_model
@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        pytest.param([1, 2, 3, 4, 9, 2, 7, 1, 2], [3, 4], id="longest-match"),
        pytest.param([1, 2, 3, 1, 4, 5, 1], [4, 5], id="latest-match"),
        pytest.param([1, 2, 3], [], id="no-match"),
    ],
)
def test_the_drafter_copies_what_followed_before(tokens, guesses):
    assert ngram_drafter(depth=2)(tokens, None) == guesses
