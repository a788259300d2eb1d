"""Drafts as EAGLE does: a small head predicts the model's next hidden state, again and again.

The head here is an MLP, where EAGLE's is a decoder layer. sessions/recipes.py trains it.
"""

import torch
from safetensors.torch import load_file
from torch.nn.functional import gelu, linear


def eagle_drafter(llm, head_path, depth):
    head = load_file(head_path / "head.safetensors", device=str(llm.device))
    head = {name: weight.to(llm.dtype) for name, weight in head.items()}
    embeddings = llm.get_input_embeddings().weight

    def draft(tokens, feature):
        token, guesses = tokens[-1], []
        for _ in range(depth):
            inputs = (torch.cat([feature, embeddings[token]]) - head["mean"]) / head["spread"]
            inner = gelu(linear(inputs, head["up.weight"], head["up.bias"]))
            feature = linear(inner, head["down.weight"], head["down.bias"])
            token = llm.get_output_embeddings()(feature).argmax().item()
            guesses.append(token)
        return guesses

    return draft
