"""Temperature, top-k and top-p sampling."""

import torch


def distribution(logits, temperature=1.0, top_k=None, top_p=None):
    ranked, order = (logits / temperature).sort(-1, descending=True)
    if top_k is not None:
        ranked[..., top_k:] = -torch.inf
    if top_p is not None:
        shares = ranked.softmax(-1)
        # The token that crosses top_p stays, so the set is never empty.
        ranked[shares.cumsum(-1) - shares >= top_p] = -torch.inf
    return torch.zeros_like(logits).scatter(-1, order, ranked.softmax(-1))


def sampler(seed, **settings):
    """Returns a `pick` for `generate`. It draws on the CPU, so a seed means the same everywhere."""
    generator = torch.Generator().manual_seed(seed)

    def pick(logits):
        shares = distribution(logits, **settings).cpu()
        return torch.multinomial(shares, 1, generator=generator)[:, 0].to(logits.device)

    return pick
