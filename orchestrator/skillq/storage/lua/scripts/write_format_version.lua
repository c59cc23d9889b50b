-- Stores the format version of the data. It also serves as a cheap write for WAIT and WAITAOF to wait for.
--
-- ARGV: Redis's run id if it has no append-only file, and otherwise nothing. was_restored.lua reads that id.
-- Returns the format version.
-- Invariant: the stored version never decreases, because the prelude rejects a newer one.

local run_id = ARGV[1]
if run_id and call('HGET', PREFIX .. SWEEP_STATE_KEY, 'unlogged_run_id') ~= run_id then
  call('HSET', PREFIX .. SWEEP_STATE_KEY, 'unlogged_run_id', run_id, 'unlogged_at', format_integer(NOW))
end
call('SET', PREFIX .. 'format', FORMAT)
return FORMAT
