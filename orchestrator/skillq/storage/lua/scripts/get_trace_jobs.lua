-- Reads what is recorded of the jobs of some requests, unmasked. It only reads.
-- uses: loaders shared_values
--
-- ARGV: the id of the job in focus, '1' for only the jobs that can contribute secret values, then root job ids.
-- Returns {record as JSON, input, outcome, trace events, request text, secrets} for the job in focus, the root jobs and
-- their traced descendants. A large input or outcome is omitted, and its size is returned instead.
-- Invariant: the values of a job with writeOnly fields are never omitted, because the caller must learn them to mask
-- them elsewhere. Those of a deleted version always are, because nobody can tell which of its fields to mask.

local MAX_VALUE_BYTES = 1048576
local MAX_REPLY_BYTES = 16 * 1048576 -- Failed jobs may use as much again.

local focus_id, only_secret_holders = ARGV[1], ARGV[2] == '1'
local reply, byte_count = {}, 0

-- Returns whether all versions whose schemas say which fields of `job` are writeOnly still exist.
local function can_be_masked(job)
  for _, digest in ipairs(split_words(job.digest .. ' ' .. (job.hidden_by or ''))) do
    if not load_skill(digest).name then return false end
  end
  return true
end

-- Returns the data `field` of `job`, or its size if it is omitted. `is_required` lifts the size limits.
local function read_value(job, field, is_required)
  local data_key = PREFIX .. JOB_DATA_PREFIX .. job.id
  local size = call('HSTRLEN', data_key, field)
  if field == 'input' then size = math.max(size, tonumber(job.input_bytes or 0)) end -- With its shared values.
  local max_bytes = job.status == 'error' and 2 * MAX_REPLY_BYTES or MAX_REPLY_BYTES
  local fits = not only_secret_holders and size <= MAX_VALUE_BYTES and byte_count < max_bytes
  if not (is_required or fits) or not can_be_masked(job) then return size end
  byte_count = byte_count + size
  return expand_shared_values(job, call('HGET', data_key, field)) or size
end

local function append_job(id)
  local job = load_job(id)
  if not job then return end
  local is_required = load_skill(job.digest).hides or job.hidden_by or id == focus_id
  local secrets, request = unpack(call('HMGET', PREFIX .. JOB_DATA_PREFIX .. id, 'secrets', 'request'))
  if only_secret_holders and not (is_required or job.pinned or secrets) then return end
  local input = read_value(job, 'input', is_required)
  local outcome = read_value(job, 'outcome', is_required)
  local events = job.noted and call('LRANGE', PREFIX .. 'trace:' .. id, 0, -1) or {}
  reply[#reply + 1] = {cjson.encode(job), input, outcome, events, request, secrets}
end

local has_focus_job = false
for index = 3, #ARGV do
  local root_id = ARGV[index]
  local ids = call('LRANGE', PREFIX .. TRACED_DESCENDANTS_PREFIX .. root_id, 0, -1)
  table.insert(ids, 1, root_id)
  for _, id in ipairs(ids) do
    has_focus_job = has_focus_job or id == focus_id
    append_job(id)
  end
end
if not has_focus_job then append_job(focus_id) end
return reply
