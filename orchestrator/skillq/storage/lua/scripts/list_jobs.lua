-- Reads one page of the jobs that have a status and match a filter, the most recently changed first. It only reads.
-- uses: visibility
--
-- ARGV: the status, the earliest time, the time to stay below, the expected fields as JSON with lower-case values,
--       the maximum number of jobs, the id of a token that must be allowed to see them or ''.
-- Returns {the time to continue below, or '' at the end, then each job's record as JSON}.
-- Invariant: one call examines a bounded number of jobs.

local MAX_EXAMINED_JOBS = 1000

local status = ARGV[1]
local min_time, max_time = tonumber(ARGV[2]), tonumber(ARGV[3])
local expected = cjson.decode(ARGV[4])
local max_count = tonumber(ARGV[5])
local viewer = load_viewer(ARGV[6])

local field_names = {}
for name in pairs(expected) do field_names[#field_names + 1] = name end
local page_size = MAX_EXAMINED_JOBS
if not field_names[1] and not viewer then page_size = math.min(page_size, max_count + 1) end

-- Returns the key of the smallest index that lists all matching jobs.
local function choose_index()
  local status_key = PREFIX .. 'jobs:' .. status
  local candidates = {}
  if expected.project and expected.project ~= OPERATOR_PROJECT then
    candidates[#candidates + 1] = status_key .. '@' .. expected.project
  end
  if expected.skill and FINAL_STATUSES[status] then
    candidates[#candidates + 1] = status_key .. '/' .. expected.skill
  end
  local smallest_key = status_key
  for _, key in ipairs(candidates) do
    if call('ZCARD', key) < call('ZCARD', smallest_key) then smallest_key = key end
  end
  return smallest_key
end

-- Returns the descendants of `root_id` in the status and time range, as ZRANGE would: ids and times alternating.
-- Returns nil unless the request's trace lists all its descendants. A step is kept as long as its run, which can be
-- longer than it stays in the index.
local function list_traced_descendants(root_id)
  local ids = call('LRANGE', PREFIX .. TRACED_DESCENDANTS_PREFIX .. root_id, 0, -1)
  local descendant_count = tonumber(call('HGET', PREFIX .. JOB_PREFIX .. root_id, 'descendants'))
  if not descendant_count or #ids < descendant_count then return nil end
  local entries = {}
  for _, id in ipairs(ids) do
    local job_status, changed = unpack(call('HMGET', PREFIX .. JOB_PREFIX .. id, 'status', 'changed'))
    local changed_at = job_status == status and tonumber(changed)
    if changed_at and changed_at >= min_time and changed_at < max_time then
      entries[#entries + 1] = {id = id, changed_at = changed_at}
    end
  end
  table.sort(entries, function(left, right) return left.changed_at > right.changed_at end)
  local page = {}
  for _, entry in ipairs(entries) do
    page[#page + 1] = entry.id
    page[#page + 1] = entry.changed_at
  end
  return page
end

local function format_score(time)
  if time == math.huge then return '+inf' end
  if time == -math.huge then return '-inf' end
  return format_integer(time)
end

local function matches_filter(id)
  if field_names[1] then
    for index, value in ipairs(call('HMGET', PREFIX .. JOB_PREFIX .. id, unpack(field_names))) do
      local name = field_names[index]
      local default = name == 'project' and OPERATOR_PROJECT or ''
      if string.lower(value or default) ~= expected[name] then return false end
    end
  end
  return is_visible(viewer, id)
end

local page
local parent = expected.parent and load_job(expected.parent)
if parent then
  if not parent.has_children then return {''} end
  -- Children are created after their parent, and end with it at the latest.
  min_time = math.max(min_time, tonumber(parent.created))
  if FINAL_STATUSES[parent.status] then max_time = math.min(max_time, parent.changed + SECOND) end
  page = list_traced_descendants(parent.root or parent.id)
end
page = page or call('ZRANGE', choose_index(), '(' .. format_score(max_time), format_score(min_time),
  'BYSCORE', 'REV', 'LIMIT', 0, page_size, 'WITHSCORES')

local reply = {''}
for index = 1, #page, 2 do
  local job = matches_filter(page[index]) and load_job(page[index])
  if job then reply[#reply + 1] = cjson.encode(job) end
  if #reply > max_count or index + 1 == 2 * page_size then
    reply[1] = format_integer(tonumber(page[index + 1]))
    break
  end
end
return reply
