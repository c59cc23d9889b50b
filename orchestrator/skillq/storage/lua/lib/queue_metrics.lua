-- Measures the backlog of each domain, and keeps a time series of it for the last half hour.

local METRIC_SAMPLE_INTERVAL_S = 5
local MAX_METRIC_SAMPLES = 360

-- Returns for each domain with queued jobs {their number, since when the oldest has been queued}.
local function measure_backlog()
  local backlogs = {}
  for _, subqueue in ipairs(call('ZRANGE', PREFIX .. SUBQUEUES_KEY, 0, -1)) do
    local domain = string.match(subqueue, '^%S+')
    local members_key = PREFIX .. 'queued:' .. subqueue
    local job_count, oldest_queued_at = unpack(backlogs[domain] or {0, NOW})
    -- Requeued jobs come first and have negative sequence numbers, so the oldest job heads one of two ranges.
    for _, min_score in ipairs({'-inf', 0}) do
      local id = call('ZRANGE', members_key, min_score, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
      local queued_at = id and call('HGET', PREFIX .. JOB_PREFIX .. id, 'changed')
      if queued_at then oldest_queued_at = math.min(oldest_queued_at, tonumber(queued_at)) end
    end
    backlogs[domain] = {job_count + call('ZCARD', members_key), oldest_queued_at}
  end
  return backlogs
end

-- Appends the sample [time, {domain: [queued, succeeded, failed]}], unless the last sample is recent.
local function sample_queue_metrics()
  local key = PREFIX .. METRIC_SAMPLES_KEY
  local last_sampled_at = tonumber(string.match(call('LINDEX', key, -1) or '[0', '%d+'))
  if math.abs(NOW - last_sampled_at) < METRIC_SAMPLE_INTERVAL_S * SECOND then return end
  local backlogs = measure_backlog()
  local domains = {}
  for _, domain in ipairs(call('SMEMBERS', PREFIX .. 'domains')) do
    local totals = {success = 0, error = 0}
    for field, count in pairs(read_hash(DOMAIN_METRICS_PREFIX .. domain) or {}) do
      local status = string.match(field, '^(%a+):%d')
      if totals[status] then totals[status] = totals[status] + count end
    end
    domains[domain] = {backlogs[domain] and backlogs[domain][1] or 0, totals.success, totals.error}
  end
  call('RPUSH', key, '[' .. format_integer(NOW) .. ',' .. cjson.encode(domains) .. ']')
  call('LTRIM', key, -MAX_METRIC_SAMPLES, -1)
  call('EXPIRE', key, METRIC_SAMPLE_INTERVAL_S * MAX_METRIC_SAMPLES)
end
