-- Store a worker's status report, and add to its domains' counters. It also takes a metric sample, if one is due.
-- uses: loaders queue_metrics
--
-- ARGV: worker name, seconds until the report expires (0 deletes it), the report as JSON, the worker's domains
--       (space-separated), then a domain, a field and an amount for each counter increment.
-- Returns the number of queued jobs in those domains that could start now, if there were enough slots.
local EXPIRED_REPORT_TTL_S = 3600
local worker, valid_for_s, report_json, domains = ARGV[1], tonumber(ARGV[2]), ARGV[3], split_to_set(ARGV[4])
local reports_key = PREFIX .. WORKER_REPORTS_KEY

-- `until_us` is the first member, so that it can be read without decoding the JSON.
local expires_at = format_integer(NOW + valid_for_s * SECOND)
call('HSET', reports_key, worker, '{"until_us":' .. expires_at .. ',' .. string.sub(report_json, 2))
if valid_for_s == 0 then call('HDEL', reports_key, worker) end
call('EXPIRE', reports_key, EXPIRED_REPORT_TTL_S)
for i = 5, #ARGV, 3 do increment_counter('meter:' .. ARGV[i], ARGV[i + 1], tonumber(ARGV[i + 2])) end
if math.random(30) == 1 then -- Reading every report on each call would be too slow.
  for other_worker, stored_json in pairs(read_hash(WORKER_REPORTS_KEY) or {}) do
    local expired_at = tonumber(string.match(stored_json, '%d+'))
    if expired_at < NOW - EXPIRED_REPORT_TTL_S * SECOND then call('HDEL', reports_key, other_worker) end
  end
end
sample_queue_metrics()

-- Returns how many jobs of a subqueue its limits allow to start. A subqueue without a digest has no limits.
local function get_start_capacity(digest)
  if digest == '' then return math.huge end
  local skill = load_skill(digest)
  local oldest_start = skill.rate and call('LINDEX', PREFIX .. 'starts:' .. skill.name, skill.rate - 1)
  if oldest_start and NOW - oldest_start < skill.rate_s * SECOND then return 0 end
  if skill.concurrency then
    return math.max(skill.concurrency - call('SCARD', PREFIX .. 'running:' .. skill.name), 0)
  end
  return skill.rate or 0
end

local startable_count = 0
for _, subqueue in ipairs(call('ZRANGE', PREFIX .. SUBQUEUES_KEY, 0, -1)) do
  local domain, digest = string.match(subqueue, '^(%S+) %d+ ?(%x*)')
  if domains[domain] then
    local queued_count = call('ZCARD', PREFIX .. 'queued:' .. subqueue)
    startable_count = startable_count + math.min(queued_count, get_start_capacity(digest))
  end
end
return startable_count
