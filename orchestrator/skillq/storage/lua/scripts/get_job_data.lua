-- Reads JSON fields of a job's data, with the values that steps share filled in. It only reads.
-- uses: loaders shared_values
--
-- ARGV: the job's id, then field names.
-- Returns a value or nil for each field, or nil if there is no such job.

local job = load_job(ARGV[1])
if not job then return nil end
local values = call('HMGET', PREFIX .. JOB_DATA_PREFIX .. job.id, unpack(ARGV, 2))
for index, value in ipairs(values) do values[index] = expand_shared_values(job, value) end
return values
