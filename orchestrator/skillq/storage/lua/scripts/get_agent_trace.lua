-- Read the events that an agent stored for one request.
--
-- ARGV: trace id.
-- Returns {project, events as JSON}, with two nils if there is no such trace.
return call('HMGET', PREFIX .. 'ask:' .. ARGV[1], 'project', 'frames')
