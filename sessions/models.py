"""The models that tests may ask for. A test gets the smallest with the abilities that it needs."""

from nox_tiers import Model

from . import recipes

# Named one by one, since * also matches inside folders such as onnx/ and runs/.
FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]

pythia = Model(
    recipes.PYTHIA,
    revision=recipes.PYTHIA_REVISION,
    files=FILES,
    size="31MB",
    abilities={"generate"},
    max_len=2048,
)

smollm = Model(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    revision="12fd25f77366fa6b3b4b768ec3050bf629380bac",
    files=[*FILES, "merges.txt", "vocab.json"],
    size="273MB",
    abilities={"generate", "chat"},
    max_len=8192,
)

# None of these claims "generate": being smallest, it would be given to tests that need real text.
built = [
    Model("local/pythia-14m-eagle", build=recipes.eagle_head, size="1MB", abilities={"eagle-head"}),
    Model("local/dense-bf16", build=recipes.dense_bf16, size="3MB", abilities={"dense", "bf16"}),
    Model("local/dense-fp8", build=recipes.dense_fp8, size="2MB", abilities={"dense", "fp8"}),
    Model("local/moe", build=recipes.moe, size="16MB", abilities={"moe"}),
]
