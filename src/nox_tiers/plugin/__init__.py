"""All that runs inside pytest. Nothing outside this folder imports it."""
