import pytest
import torch
from safetensors.torch import load_file

from inference.engine.decoding import score
from inference.engine.loading import load_llm
from inference.engine.server import serve

pytestmark = pytest.mark.advanced_model

# From both halves of the vocabulary, since each rank embeds only its own.
PROMPT = [3, 141, 59, 226, 53, 189, 79, 232]


@pytest.mark.devices(2, memory="4GiB")
@pytest.mark.parametrize(
    "tolerance",
    [
        pytest.param(0.1, id="dense-bf16", marks=pytest.mark.model(needs={"dense", "bf16"})),
        pytest.param(0.1, id="dense-fp8", marks=pytest.mark.model(needs={"dense", "fp8"})),
        pytest.param(1e-3, id="moe", marks=pytest.mark.model(needs={"moe"})),
    ],
)
def test_two_ranks_answer_as_one_process_does(model, tolerance):
    with serve(model.path, tp_size=2) as post:
        reply = post(prompt=PROMPT, max_tokens=8)

    llm = load_llm(model.path)
    assert reply["rank_weights"] < 0.6 * llm.num_parameters(), "the model was not split"
    assert len(reply["tokens"]) == 8
    # Ranks round differently, which may break a near tie the other way. So score the server's own
    # tokens: each must be as likely as it said, and no other may be clearly likelier.
    logprobs = score(llm, PROMPT, reply["tokens"])
    claimed = pytest.approx(reply["logprobs"], abs=tolerance)
    assert logprobs[range(8), reply["tokens"]].tolist() == claimed
    assert logprobs.amax(-1).tolist() == claimed


@pytest.mark.devices(1, memory="2GiB")
@pytest.mark.model(needs={"dense", "fp8"})
@pytest.mark.model(needs={"dense", "bf16"})
def test_fp8_weights_load_close_to_their_bf16_originals(models):
    """Two ranks and one process would also agree if both ignored the scales."""
    fp8, bf16 = (models.get(needs={"dense", dtype}).path for dtype in ("fp8", "bf16"))
    on_disk = load_file(fp8 / "model.safetensors")
    assert on_disk["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn

    loaded, original = load_llm(fp8).state_dict(), load_llm(bf16).state_dict()

    torch.testing.assert_close(loaded, original, rtol=0.07, atol=1e-4)  # three bits of mantissa
