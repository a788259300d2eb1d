"""Recipes for the models that are built, not fetched. Each is given an empty folder to write into.

They run in the test environment. `nox -l` imports this file too, where there is no torch, so each
function imports what it needs.
"""

# Pinned here, so that moving the pin also retrains the head that depends on it.
PYTHIA = "EleutherAI/pythia-14m"
PYTHIA_REVISION = "cf967c0a9a04383db6f7b1108d86b2962634b4ac"

FP8_BLOCK = 128


def dense_bf16(folder):
    _random_model("llama", "bfloat16").save_pretrained(folder)


def dense_fp8(folder):
    """The weights of `dense_bf16` as float8, with one scale for each block of a matrix."""
    import torch
    from transformers import FineGrainedFP8Config

    llm = _random_model("llama", "bfloat16")
    weights = llm.state_dict()
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        blocks = weights[name].float().view(rows // FP8_BLOCK, FP8_BLOCK, -1, FP8_BLOCK)
        scales = blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
        weights[name] = (blocks / scales).view(rows, columns).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales.squeeze((1, 3))
    llm.config.quantization_config = FineGrainedFP8Config(weight_block_size=(FP8_BLOCK, FP8_BLOCK))
    llm.save_pretrained(folder, state_dict=weights)


def moe(folder):
    """In float32, since in 16 bits rounding alone can send a token to another expert."""
    llm = _random_model("mixtral", "float32", num_local_experts=4, num_experts_per_tok=2)
    llm.save_pretrained(folder)


def eagle_head(folder):
    """Learns Pythia's next hidden state from its last one and the token that it chose."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    llm = AutoModelForCausalLM.from_pretrained(PYTHIA, revision=PYTHIA_REVISION, dtype="float32")
    llm.requires_grad_(False)
    vocabulary = llm.get_output_embeddings()

    # The training text is the model's own, from random starts. Low ids are common tokens.
    starts = torch.randint(200, 5000, (256, 3))
    text = llm.generate(starts, do_sample=False, max_new_tokens=24, eos_token_id=None)
    features = llm.base_model(text).last_hidden_state
    embeddings = llm.get_input_embeddings()(text)
    inputs = torch.cat([features[:, :-1], embeddings[:, 1:]], dim=-1).flatten(0, 1)
    targets = features[:, 1:].flatten(0, 1)
    mean, spread = inputs.mean(0), inputs.std(0)
    inputs = (inputs - mean) / spread
    # Scoring only the tokens that occur is far cheaper than scoring the whole vocabulary.
    common = vocabulary.weight[text.unique()]

    up, down = torch.nn.Linear(inputs.shape[1], 512), torch.nn.Linear(512, targets.shape[1])
    down.bias.data = targets.mean(0)
    head = torch.nn.ModuleDict({"up": up, "down": down})
    optimizer = torch.optim.Adam(head.parameters(), lr=3e-3)
    for batch in torch.randint(len(inputs), (400, 128)):
        predicted = down(torch.nn.functional.gelu(up(inputs[batch])))
        # As in EAGLE: match the hidden state, and the token that it stands for.
        loss = torch.nn.functional.smooth_l1_loss(predicted, targets[batch])
        choices = (targets[batch] @ common.T).argmax(-1)
        loss += 0.1 * torch.nn.functional.cross_entropy(predicted @ common.T, choices)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    save_file({**head.state_dict(), "mean": mean, "spread": spread}, folder / "head.safetensors")


def _random_model(architecture, dtype, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(
        architecture,
        vocab_size=256,
        hidden_size=2 * FP8_BLOCK,  # each of two ranks gets whole blocks
        intermediate_size=4 * FP8_BLOCK,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        initializer_range=0.05,  # large enough that a wrong layer changes the answer
        **settings,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype)
