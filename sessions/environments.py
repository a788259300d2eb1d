"""What is installed where tests run. nox-tiers adds itself and pytest."""

from nox_tiers import Environment

default = Environment(
    "default",
    install=["torch==2.13.0", "transformers", "accelerate"],
    constraints="constraints/default.txt",
    # Imported once, in place of once for each collection and each worker.
    preload=["torch", "transformers.models.auto.modeling_auto", "transformers.modeling_utils"],
)

# PyPI's torch sees no AMD GPU, so AMD machines bring these packages in their image.
rocm = Environment("rocm", system=True)

# What bootstrap.py installs. It is declared so that `nox -s lock` refreshes its pins too.
dev = Environment("dev", install=["-e", ".[dev]"], constraints="constraints/dev.txt")

py312 = Environment("py312", python="3.12", install=["-e", "."], constraints="constraints/dev.txt")
