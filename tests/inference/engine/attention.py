"""Sequence-parallel attention: each rank holds one stretch of the sequence.

Tensors are [heads, tokens, head size]. There may be fewer key and value heads than query heads.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from inference.engine.device import DEVICE
from inference.engine.ranks import launch, process_group, wait_until


def ulysses(query, key, value, causal):
    """Trades a stretch of every head for the whole of a few heads, attends, and trades back."""

    def trade(tensor, split, join):
        sent = torch.stack(tensor.chunk(dist.get_world_size(), dim=split))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        return torch.cat(received.unbind(), dim=join)

    whole = [trade(tensor, split=0, join=1) for tensor in (query, key, value)]
    output = scaled_dot_product_attention(*whole, is_causal=causal, enable_gqa=True)
    return trade(output, split=1, join=0)


def ring(query, key, value, causal):
    """Passes keys and values round the ranks, and weighs the partial results together."""
    rank, count = dist.get_rank(), dist.get_world_size()
    heads, length, size = query.shape
    offsets = torch.arange(length, device=query.device)
    held = torch.stack([key, value])
    outputs, weights = [], []
    for step in range(count):
        if step:
            held = pass_on(held, to=(rank + 1) % count, source=(rank - 1) % count)
        owner = (rank - step) % count
        if causal and owner > rank:
            continue
        keys, values = held.float().repeat_interleave(heads // len(key), dim=1)
        scores = query.float() @ keys.mT / size**0.5
        if causal and owner == rank:
            scores = scores.masked_fill(offsets > offsets[:, None], -torch.inf)
        outputs.append(scores.softmax(-1) @ values)
        weights.append(scores.logsumexp(-1, keepdim=True))
    return (torch.stack(weights).softmax(0) * torch.stack(outputs)).sum(0).to(query.dtype)


def pass_on(sent, to, source):
    received = torch.empty_like(sent)
    transfers = [dist.P2POp(dist.isend, sent, to), dist.P2POp(dist.irecv, received, source)]
    for transfer in dist.batch_isend_irecv(transfers):
        transfer.wait()
    return received


METHODS = {"ulysses": ulysses, "ring": ring}


def parallel_attention(method, tensors, causal, count, folder):
    """Splits query, key and value over `count` processes, and joins what they return."""
    for rank in range(count):
        stretches = [tensor.chunk(count, dim=1)[rank].clone() for tensor in tensors]
        torch.save((method, stretches, causal), folder / f"input-{rank}.pt")
    with launch(__name__, count, folder) as ranks:
        wait_until(lambda: all(rank.poll() == 0 for rank in ranks), ranks)
    return torch.cat([torch.load(folder / f"output-{rank}.pt") for rank in range(count)], dim=1)


def main(folder):
    rank = dist.get_rank()
    method, stretches, causal = torch.load(folder / f"input-{rank}.pt")
    output = METHODS[method](*(stretch.to(DEVICE) for stretch in stretches), causal)
    torch.save(output.cpu(), folder / f"output-{rank}.pt")


if __name__ == "__main__":
    with process_group():
        main(Path(sys.argv[1]))
