import pytest
import torch

from inference.engine.decoding import generate, greedy, score

pytestmark = [pytest.mark.devices(1, memory="2GiB"), pytest.mark.model(needs={"generate"})]


def reference(llm, prompt, max_tokens):
    tokens = torch.tensor([prompt], device=llm.device)
    output = llm.generate(tokens, do_sample=False, max_new_tokens=max_tokens, eos_token_id=None)
    return output[0, len(prompt) :].tolist()


@pytest.mark.core_model
def test_greedy_decoding_equals_transformers(llm, prompts):
    for prompt in prompts:
        assert generate(llm, [prompt], 16) == [reference(llm, prompt, 16)]


@pytest.mark.core_model
def test_a_batch_equals_its_prompts_one_by_one(llm, prompts):
    assert generate(llm, prompts, 16) == [generate(llm, [prompt], 16)[0] for prompt in prompts]


@pytest.mark.core_model
def test_the_model_finishes_a_common_phrase(llm, tokenizer):
    [answer] = generate(llm, [tokenizer.encode("The President of the United")], 1)

    assert tokenizer.decode(answer) == " States"


@pytest.mark.core_model
def test_an_answer_ends_at_the_stop_token(llm, prompts):
    [whole] = generate(llm, prompts[:1], 16)
    stop = whole[3]

    assert generate(llm, prompts[:1], 16, stop=stop) == [whole[: whole.index(stop)]]


@pytest.mark.advanced_model
def test_the_cache_changes_no_probability(llm, prompts):
    cached = []

    def pick(logits):
        cached.append(logits[0].softmax(-1).cpu())
        return greedy(logits)

    [answer] = generate(llm, prompts[:1], 64, pick)

    uncached = score(llm, prompts[0], answer).exp()
    torch.testing.assert_close(torch.stack(cached), uncached, atol=1e-4, rtol=0)


# No tier's mark, so only nightly selects it.
def test_decoding_fills_the_whole_context(model, llm, prompts):
    prompt = (prompts[1] * model.max_len)[: model.max_len - 16]

    assert generate(llm, [prompt], 16) == [reference(llm, prompt, 16)]
