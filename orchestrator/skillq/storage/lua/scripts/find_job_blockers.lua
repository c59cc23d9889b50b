-- Finds what would keep a queued job of each version from starting. It only reads.
-- uses: blockers
--
-- ARGV: digests.
-- Returns a `Blocker` of jobs/blockers.py, as JSON, for each version that is blocked.

local is_redis_full = get_free_bytes(CLAIM_MEMORY_FRACTION) < 0
local reply = {}
for _, digest in ipairs(ARGV) do
  local reason, detail = find_blocker(digest)
  if is_redis_full then reason = 'redis_full' end
  if reason then reply[#reply + 1] = cjson.encode(describe_blocker(digest, reason, detail)) end
end
return reply
