import pytest

from inference.engine.decoding import generate
from inference.engine.loading import load_llm, load_tokenizer

pytestmark = [pytest.mark.advanced_model, pytest.mark.devices(1, memory="2GiB")]

MAX_TOKENS = 48


@pytest.fixture(scope="module")
def chat(models):
    """Loaded once: nox-tiers keeps a file's tests on one worker unless splitting them pays."""
    path = models.get(needs={"chat"}, min_len=4096).path
    llm, tokenizer = load_llm(path, dtype="float32"), load_tokenizer(path)

    def reply(*turns):
        roles = ["user", "assistant"]
        messages = [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        [answer] = generate(llm, [prompt], MAX_TOKENS, stop=tokenizer.eos_token_id)
        assert len(answer) < MAX_TOKENS, "the model never ended its turn"
        return tokenizer.decode(answer)

    return reply


def test_it_answers_a_question(chat):
    assert "Paris" in chat("What is the capital of France?")


@pytest.mark.parametrize("name", ["Biscuit", "Pepper"])
def test_it_remembers_an_earlier_turn(chat, name):
    assert name in chat(f"My dog is called {name}.", "What a nice name!", "What is my dog called?")
