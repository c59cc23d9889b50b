-- Count the jobs that cannot proceed until an operator acts.
-- uses: blockers
--
-- Returns a blocker with its `job_count`, as JSON, for each cause.

local OVERDUE_AFTER_S, APPROVAL_OVERDUE_AFTER_S = 30, 86400
local is_full, reply = get_free_bytes(CLAIM_MEMORY_FRACTION) < 0, {}

local function add_stall(blocker, job_count)
  blocker.job_count = job_count
  if job_count > 0 then reply[#reply + 1] = cjson.encode(blocker) end
end

local function count_before(key, time)
  return call('ZCOUNT', PREFIX .. key, '-inf', format_integer(time))
end

local queued_digests = {}
for _, subqueue in ipairs(call('ZRANGE', PREFIX .. SUBQUEUES_KEY, 0, -1)) do
  local domain, digest = string.match(subqueue, '^(%S+) %d+ ?(%x*)')
  local job_count = call('ZCARD', PREFIX .. 'queued:' .. subqueue)
  if is_full then
    add_stall({reason = 'redis_full', domain = domain}, job_count)
  elseif not has_live_registration('workers:' .. domain) then
    add_stall({reason = 'no_worker', domain = domain}, job_count)
  elseif digest ~= '' then
    local reason, detail = find_blocker(digest)
    if reason then add_stall(describe_blocker(digest, reason, detail), job_count) end
    queued_digests[digest] = true
  end
end
if is_full then add_stall({reason = 'redis_full'}, call('ZCARD', PREFIX .. 'advancing')) end

-- Delayed jobs, approvals and later steps hold their version too, before they are queued.
for digest, job_count in pairs(read_hash('open') or {}) do
  if not queued_digests[digest] and load_skill(digest).kind == 'function' and find_blocker(digest) == 'no_function' then
    add_stall(describe_blocker(digest, 'version_at_risk'), tonumber(job_count))
  end
end

local has_worker = has_live_worker()
local overdue_at = has_worker and NOW - OVERDUE_AFTER_S * SECOND or NOW
local overdue_count = count_before('due', overdue_at) + count_before('schedules:next', overdue_at)
for _, key in ipairs({'leases', 'advancing'}) do
  overdue_count = overdue_count + (has_worker and count_before(key, overdue_at) or call('ZCARD', PREFIX .. key))
end
add_stall({reason = 'overdue'}, overdue_count)
add_stall({reason = 'approval'}, count_before('jobs:waiting', NOW - APPROVAL_OVERDUE_AFTER_S * SECOND))

for name, last_outcome in pairs(read_hash('schedules:last') or {}) do
  if not is_job_id(last_outcome) then add_stall({reason = 'schedule_failed', detail = name .. ': ' .. last_outcome}, 1) end
end
return reply
