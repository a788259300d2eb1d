"""The GPU test suite that sessions/ runs. It falls back to the CPU where torch sees no GPU."""
