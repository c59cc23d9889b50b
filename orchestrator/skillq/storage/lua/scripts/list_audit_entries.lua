-- Read one page of a project's audit stream.
--
-- ARGV: project, entry kind, upper bound of the stream ids as XREVRANGE takes it, maximum entry count.
-- Returns {stream id, alternating field names and values} for each entry, latest first.

local project, kind, max_stream_id, max_count = unpack(ARGV)
return call('XREVRANGE', PREFIX .. 'audit:' .. project .. ':' .. kind, max_stream_id, '-', 'COUNT', max_count)
