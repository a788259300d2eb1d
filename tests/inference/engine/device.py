import torch

# A worker sees only its own GPUs, so the default one is always right. ROCm says "cuda" too.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
