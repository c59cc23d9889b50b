-- Create or replace a note. Raises OVERLOADED if Redis is nearly full.
--
-- ARGV: the note's stored key, its time to live in seconds, its JSON.

local key, ttl_s, content = unpack(ARGV)
require_free_memory(#content)
call('SET', PREFIX .. 'note:' .. key, content, 'EX', ttl_s)
