-- Store an agent's events for one request, unless recording is off or Redis is nearly full.
-- uses: loaders
--
-- ARGV: trace id, project, events as JSON, '1' if the request succeeded.
-- Returns 1 if the trace was stored, and else 0.
-- Invariant: a trace never takes the id of a job, or of another project's trace.
local trace_id, project, events_json, is_success = ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1'
local key = PREFIX .. 'ask:' .. trace_id
local owner_project = call('HGET', key, 'project')
if (owner_project and owner_project ~= project) or call('EXISTS', PREFIX .. 'job:' .. trace_id) == 1 then
  raise_error('CONFLICT', 'The id ' .. trace_id .. ' is taken.')
end
if not get_policy_settings().recording or get_free_bytes(SUBMIT_MEMORY_FRACTION) < #events_json then return 0 end
call('HSET', key, 'project', project, 'frames', events_json)
return call('EXPIRE', key, get_retention_s(is_success and 'success' or 'error'))
