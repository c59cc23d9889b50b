"""The life cycle of versions: publishing, canaries, promotion and rollback."""
