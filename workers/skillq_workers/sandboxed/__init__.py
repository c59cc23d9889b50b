"""Run directory skills in sandboxes, with the packages, hosts and secrets that they are granted."""
