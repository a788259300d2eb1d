"""Loads a model folder onto the device that this process was given."""

import transformers

from inference.engine.device import DEVICE


def load_tokenizer(path):
    return transformers.AutoTokenizer.from_pretrained(path)


def load_llm(path, dtype="auto", tp_size=1):
    config = transformers.AutoConfig.from_pretrained(path)
    if hasattr(config, "quantization_config"):
        # Widen FP8 weights as they load, since FP8 kernels exist for only some devices.
        config.quantization_config["dequantize"] = True
    if tp_size > 1:
        # The tensor-parallel plan leaves experts whole, so deal those out over the same ranks.
        ep_size = tp_size if hasattr(config, "num_experts") else 1
        split = transformers.DistributedConfig(tp_size=tp_size, ep_size=ep_size)
        placement = {"distributed_config": split}
    else:
        placement = {"device_map": DEVICE}
    llm = transformers.AutoModelForCausalLM.from_pretrained(
        path, config=config, dtype=dtype, **placement
    )
    return llm.requires_grad_(False)
