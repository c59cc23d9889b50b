-- Adds or replaces a schedule.
--
-- ARGV: the schedule's key, the schedule as JSON, its first firing in seconds if it is new, its first firing in seconds
--       if its `cron` or `timezone` has changed.
-- Returns 1 if anything changed, and otherwise 0.
-- Invariant: while `cron` and `timezone` stay the same, setting a schedule neither repeats nor drops a firing.

local schedule_key, new_json, first_if_new_s, first_if_changed_s = unpack(ARGV)
local old_json = call('HGET', PREFIX .. 'schedules', schedule_key)
if old_json == new_json then return 0 end
require_free_memory(#new_json)
call('HSET', PREFIX .. 'schedules', schedule_key, new_json)

local old_schedule = old_json and cjson.decode(old_json)
local new_schedule = cjson.decode(new_json)
if not old_schedule then
  call('ZADD', PREFIX .. 'schedules:next', format_integer(first_if_new_s * SECOND), schedule_key)
elseif old_schedule.cron ~= new_schedule.cron or old_schedule.timezone ~= new_schedule.timezone then
  call('ZADD', PREFIX .. 'schedules:next', format_integer(first_if_changed_s * SECOND), schedule_key)
end
-- The new definition was validated, so an error of the old one no longer applies.
if not is_job_id(call('HGET', PREFIX .. 'schedules:last', schedule_key)) then
  call('HDEL', PREFIX .. 'schedules:last', schedule_key)
end
return 1
