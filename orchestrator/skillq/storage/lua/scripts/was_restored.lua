-- Finds out whether Redis may have lost an earlier start of a job, because it restarted from a snapshot. It only reads.
-- uses: loaders
--
-- ARGV: the job's id.
-- Returns 1 if its request was accepted, or its schedule's firing was due, before the latest start of a Redis without
-- an append-only file. Otherwise returns 0.

local job = load_job(ARGV[1])
local root_job = job and load_job(job.root or job.id)
-- write_format_version.lua records the run id of such a Redis, and when that run was first seen.
local run_id, first_seen_at = unpack(call('HMGET', PREFIX .. SWEEP_STATE_KEY, 'unlogged_run_id', 'unlogged_at'))
if not (root_job and root_job.redis_run_id and run_id) then return 0 end
if root_job.redis_run_id == run_id then return root_job.due_before_restart and 1 or 0 end
return tonumber(root_job.created) < tonumber(first_seen_at) and 1 or 0
