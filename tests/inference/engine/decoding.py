"""Batched decoding with a key-value cache."""

import torch


def greedy(logits):
    return logits.argmax(-1)


def generate(llm, prompts, max_tokens, pick=greedy, stop=None):
    """Returns the new tokens of each prompt, up to but not including `stop`."""
    width = max(map(len, prompts))
    # Pad on the left, so that every row's next token is in the last column.
    tokens = torch.tensor([[0] * (width - len(p)) + p for p in prompts], device=llm.device)
    mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=llm.device)
    cache = None
    answers = [[] for _ in prompts]
    for _ in range(max_tokens):
        positions = (mask.cumsum(-1) - 1).clamp(min=0)
        output = llm(
            tokens,
            attention_mask=mask,
            position_ids=positions[:, -tokens.shape[1] :],
            cache=cache,
            logits_to_keep=1,
        )
        cache = output.cache
        tokens = pick(output.logits[:, -1].float())[:, None]
        mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
        for answer, token in zip(answers, tokens[:, 0].tolist(), strict=True):
            answer.append(token)
        if all(stop in answer for answer in answers):
            break
    return [answer[: answer.index(stop)] if stop in answer else answer for answer in answers]


def score(llm, prompt, answer):
    """The log-probabilities over the vocabulary at each token of `answer`, with no cache."""
    tokens = torch.tensor([prompt + answer[:-1]], device=llm.device)
    logits = llm(tokens, use_cache=False, logits_to_keep=len(answer)).logits[0]
    return logits.float().log_softmax(-1).cpu()
