-- Deletes a schedule.
--
-- ARGV: the schedule's key.
-- Returns 1 if it existed, and otherwise 0.
-- Invariant: a firing that is in progress creates no job afterwards, because submit_jobs.lua checks schedules:next.

local schedule_key = ARGV[1]
call('ZREM', PREFIX .. 'schedules:next', schedule_key)
call('HDEL', PREFIX .. 'schedules:last', schedule_key)
return call('HDEL', PREFIX .. 'schedules', schedule_key)
