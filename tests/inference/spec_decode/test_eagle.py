import pytest

from inference.engine.decoding import generate
from inference.engine.eagle import eagle_drafter
from inference.engine.speculation import speculate

pytestmark = [
    pytest.mark.devices(1, memory="2GiB"),
    # A head fits only the model that it was trained on, so the target is named.
    pytest.mark.model("EleutherAI/pythia-14m"),
    pytest.mark.model(needs={"eagle-head"}),
]


@pytest.mark.parametrize(
    "depth",
    [
        pytest.param(3, marks=pytest.mark.core_model),
        pytest.param(5, marks=pytest.mark.advanced_model),
    ],
)
def test_output_equals_greedy_decoding(llm, models, prompts, depth):
    draft = eagle_drafter(llm, models.get(needs={"eagle-head"}).path, depth)

    runs = [speculate(llm, prompt, 40, draft) for prompt in prompts]

    assert [answer for answer, _ in runs] == generate(llm, prompts, 40)
    passes = [count for _, accepted in runs for count in accepted]
    assert sum(passes) >= 25, "too few guesses were accepted"  # about 50 when all is well
    assert max(passes) >= 2, "no guess that built on another guess was accepted"
