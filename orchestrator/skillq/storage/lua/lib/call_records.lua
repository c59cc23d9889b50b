-- Records of the at-most-once calls that a job and its nested calls have made, in all its attempts and retries.
-- uses: loaders
--
-- They are the fields `once:KEY` of the outermost caller's data. Their JSON is `CallRecord` in jobs/call_records.py.

local function get_call_record_field(call_key)
  return 'once:' .. call_key
end

-- Returns the records of the outermost caller `origin_id`, as a table from field name to JSON.
local function read_call_records(origin_id)
  local records, cursor = {}, '0'
  repeat
    local reply = call('HSCAN', PREFIX .. JOB_DATA_PREFIX .. origin_id, cursor,
      'MATCH', get_call_record_field('*'), 'COUNT', 1000)
    local entries = reply[2]
    for index = 1, #entries, 2 do records[entries[index]] = entries[index + 1] end
    cursor = reply[1]
  until cursor == '0'
  return records
end

local function store_call_record(origin_id, call_key, record_json)
  call('HSET', PREFIX .. JOB_DATA_PREFIX .. origin_id, get_call_record_field(call_key), record_json)
end

-- Gives the retry `new_id` the records of the job `old_id`.
local function copy_call_records(old_id, new_id)
  local records = read_call_records(old_id)
  for field, record_json in pairs(records) do call('HSET', PREFIX .. JOB_DATA_PREFIX .. new_id, field, record_json) end
  if next(records) then return end
  -- Jobs stored in format 1 may have no records. Their calls cannot be matched, so repeating one needs approval.
  for _, id in ipairs(call('LRANGE', PREFIX .. TRACED_DESCENDANTS_PREFIX .. old_id, 0, -1)) do
    local child = load_job(id)
    if child and child.at_most_once then
      store_call_record(new_id, id, cjson.encode({key = id, skill = child.skill, job_id = id}))
    end
  end
end
