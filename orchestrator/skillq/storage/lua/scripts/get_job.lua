-- Reads one job's record, the field names of its data, and the jobs whose approval it waits for. It only reads.
-- uses: loaders
--
-- ARGV: the job's id.
-- Returns {its record as JSON, the field names, the records of those jobs as JSON}, or nil if there is no such job.

local MAX_APPROVALS = 100

local job = load_job(ARGV[1])
if not job then return nil end
local approval_ids = {job.id}
if not job.asking then
  approval_ids = call('ZRANGE', PREFIX .. PENDING_APPROVALS_PREFIX .. job.id, 0, MAX_APPROVALS - 1)
end
local approval_records = {}
for index, id in ipairs(approval_ids) do approval_records[index] = cjson.encode(load_job(id)) end
return {cjson.encode(job), call('HKEYS', PREFIX .. JOB_DATA_PREFIX .. job.id), approval_records}
