"""The Redis keys that Python uses, without the prefix. lua/lib/prelude.lua documents every key.

script_loader.py also defines these names in Lua.
"""

FILE_STORE_KEY = "filestore"
HINTS_KEY = "hints"
SEARCH_CACHE_KEY = "search"
TOKENS_KEY = "tokens"

AGENT_TRACE_PREFIX = "ask:"
CONTENT_KEY_PREFIX = "seen:"
IDEMPOTENCY_KEY_PREFIX = "key:"
INBOX_PREFIX = "inbox:"
JOB_DATA_PREFIX = "data:"
JOB_PREFIX = "job:"
RUN_FILES_PREFIX = "files:"
RUN_RESULTS_PREFIX = "run:"
SKILL_PREFIX = "skill:"
TOKEN_HASH_PREFIX = "bearer:"
TUNINGS_PREFIX = "tunings:"
UPLOAD_PREFIX = "upload:"
VECTORS_PREFIX = "vectors:"
WAKEUP_PREFIX = "bell:"
