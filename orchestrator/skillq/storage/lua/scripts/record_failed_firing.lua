-- Records that a firing of a schedule created no job, and sets the next firing.
--
-- ARGV: the schedule's key, the time of the failed firing in seconds, that of the next firing, the error as text.
-- Returns 1, or 0 if another worker has handled this firing.
-- Invariant: each firing is handled once, either here or by submit_jobs.lua.

local schedule_key, at_s, next_at_s, error_text = unpack(ARGV)
if tonumber(call('ZSCORE', PREFIX .. 'schedules:next', schedule_key)) ~= at_s * SECOND then return 0 end
call('ZADD', PREFIX .. 'schedules:next', format_integer(next_at_s * SECOND), schedule_key)
call('HSET', PREFIX .. 'schedules:last', schedule_key, error_text)
return 1
