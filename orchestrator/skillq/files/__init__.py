"""The contents of jobs' files: small ones in Redis, and large ones streamed through a directory or S3."""
