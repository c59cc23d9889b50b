-- Cache a search corpus or embeddings for other processes, unless Redis is nearly full.
--
-- ARGV: the key of a hash without the prefix, then fields and values, alternating.
-- Returns 1 if they were stored, and else 0.
local CACHE_TTL_S = 400 * 86400
local key, first_value = PREFIX .. ARGV[1], ARGV[3]
if get_free_bytes(SUBMIT_MEMORY_FRACTION) < 2 * #first_value then return 0 end
call('HSET', key, unpack(ARGV, 2))
return call('EXPIRE', key, CACHE_TTL_S)
