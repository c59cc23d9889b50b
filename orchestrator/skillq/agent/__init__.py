"""The built-in LLM agent behind `skillq ask` and `skillq eval`."""
