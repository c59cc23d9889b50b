"""The handlers of the endpoints whose declaration in `skillq.api` names no service operation."""
