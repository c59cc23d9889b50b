-- Stores once the large values that several steps of a request have in their input or context.
--
-- Such a value is in values:ROOT, and the step's JSON has "\1HASH\1" in its position. JSON cannot contain that byte.

local MIN_SHARED_CONTEXT_BYTES = 1024
local MIN_DROPPED_INPUT_BYTES = 16384
local DROP_INPUT_MEMORY_FRACTION = 0.5

-- Stores `value` for the request `root_id`, and returns the placeholder for it.
local function store_shared_value(root_id, value_hash, value)
  call('HSETNX', PREFIX .. 'values:' .. root_id, value_hash, value)
  return '\1' .. value_hash .. '\1'
end

-- Returns `input` with placeholders for the values at `spans`, which lists {first byte, last byte, hash}.
-- A value's first occurrence stays inline, so that a value which only one step has is freed with that step.
local function share_input(root_id, input, spans)
  local pieces, position = {}, 1
  for _, span in ipairs(spans) do
    local first, last, value_hash = unpack(span)
    if call('HSETNX', PREFIX .. 'values:' .. root_id, 'seen:' .. value_hash, '1') == 0 then
      pieces[#pieces + 1] = string.sub(input, position, first - 1)
      pieces[#pieces + 1] = store_shared_value(root_id, value_hash, string.sub(input, first, last))
      position = last + 1
    end
  end
  return table.concat(pieces) .. string.sub(input, position)
end

-- Returns a placeholder for `context` if that is large, and otherwise `context`, which may be false.
local function share_context(root_id, context)
  if not context or #context < MIN_SHARED_CONTEXT_BYTES then return context end
  return store_shared_value(root_id, redis.sha1hex(context), context)
end

-- Returns `json`, the stored input or context of `job` or false, with its placeholders replaced by their values.
local function expand_shared_values(job, json)
  if not (json and job.root and string.find(json, '\1', 1, true)) then return json end
  local expanded = string.gsub(json, '\1(%x+)\1', function(value_hash)
    return call('HGET', PREFIX .. 'values:' .. job.root, value_hash) or
      raise_error('JOB_NOT_FOUND', 'The input of job ' .. job.id .. ' is no longer stored.')
  end)
  return expanded
end

-- Deletes the large input of `job`, a step that has succeeded, if Redis is filling up. A workflow can derive far more
-- step input than its own size, and this lets it finish without blocking submissions.
local function drop_large_input(job)
  local data_key = PREFIX .. JOB_DATA_PREFIX .. job.id
  if call('HSTRLEN', data_key, 'input') < MIN_DROPPED_INPUT_BYTES then return end
  if get_free_bytes(DROP_INPUT_MEMORY_FRACTION) > 0 then return end
  call('HSET', data_key, 'input', '"(' .. job.input_bytes .. ' bytes, not kept because Redis was over half full)"')
  call('HDEL', data_key, 'spare')
  call('HSET', PREFIX .. JOB_PREFIX .. job.id, 'input_dropped', '1', 'input_bytes', '0')
end
