"""Identity and permissions: principals, tokens, projects, the audit log and webhook signatures."""
