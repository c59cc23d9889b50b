"""The server behind `skillq serve`: the HTTP API, with the console at / and the MCP server at /mcp."""
