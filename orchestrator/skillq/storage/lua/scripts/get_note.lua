-- Read a note, and restart its time to live.
--
-- ARGV: the note's stored key, its new time to live in seconds.
-- Returns the note's JSON, or nil.

local key, ttl_s = unpack(ARGV)
return call('GETEX', PREFIX .. 'note:' .. key, 'EX', ttl_s)
