"""Speculative decoding: a cheap drafter guesses ahead, and one forward pass checks every guess."""

import torch
import transformers


def speculate(llm, prompt, max_tokens, draft):
    """Returns the greedy answer, and the number of guesses that each forward pass accepted.

    `draft(tokens, feature)` returns its guesses. `feature` is the hidden state that the model
    chose the last of `tokens` from.
    """
    cache = transformers.DynamicCache()
    tokens, guesses, accepted = list(prompt), [], []
    while len(tokens) < len(prompt) + max_tokens:
        unseen = torch.tensor([tokens[cache.get_seq_length() :] + guesses], device=llm.device)
        output = llm.base_model(unseen, cache=cache)
        features = output.last_hidden_state[0, -len(guesses) - 1 :]
        choices = llm.get_output_embeddings()(features).argmax(-1).tolist()
        right = 0
        while right < len(guesses) and guesses[right] == choices[right]:
            right += 1
        if right < len(guesses):
            cache.crop(right - len(guesses))  # forget the wrong guesses
        tokens += [*guesses[:right], choices[right]]
        accepted.append(right)
        guesses = draft(tokens, features[right])
    return tokens[len(prompt) :][:max_tokens], accepted
