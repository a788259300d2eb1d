import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from inference.engine.attention import parallel_attention

RANKS = 2
HEADS = 8
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}

pytestmark = pytest.mark.devices(RANKS, memory="2GiB")


def case(name, tier, *, causal=True, length=64, kv_heads=HEADS, dtype=torch.float32):
    return pytest.param(causal, length, kv_heads, dtype, id=name, marks=tier)


@pytest.mark.parametrize(
    ("causal", "length", "kv_heads", "dtype"),
    [
        # Each case starts its own processes, so pull requests get the two that cover most.
        case("causal-grouped", pytest.mark.core_model, kv_heads=4),
        case("bidirectional", pytest.mark.core_model, causal=False),
        case("causal", pytest.mark.advanced_model),
        case("one-token-a-rank", pytest.mark.advanced_model, length=RANKS),
        case("long", pytest.mark.advanced_model, length=1024),
        case("bf16", pytest.mark.advanced_model, dtype=torch.bfloat16),
    ],
)
@pytest.mark.parametrize("method", ["ulysses", "ring"])
def test_attention_equals_one_process(tmp_path, method, causal, length, kv_heads, dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(heads, length, 32).to(dtype) for heads in (HEADS, kv_heads, kv_heads)]

    actual = parallel_attention(method, tensors, causal, RANKS, tmp_path)

    expected = scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=True)
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[dtype], rtol=0)
