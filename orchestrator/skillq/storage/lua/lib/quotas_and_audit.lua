-- Token limits, usage counters and audit entries. A nil project is the operator's, and a nil token id the operator.
--
-- The rate limit is a generic cell rate algorithm: spent:TOKEN holds the time until which the rate is consumed.

local MAX_AUDIT_ENTRIES = '50000'
local AUDIT_TTL_S = 90 * DAY_S
local USAGE_TTL_S = 400 * DAY_S

-- `...` are further fields of the entry, as alternating names and values.
local function append_audit_entry(project, token_id, kind, ...)
  local key = PREFIX .. 'audit:' .. (project or OPERATOR_PROJECT) .. ':' .. kind
  call('XADD', key, 'MAXLEN', '~', MAX_AUDIT_ENTRIES, '*', 'token', token_id or '', ...)
  call('EXPIRE', key, format_integer(AUDIT_TTL_S))
end

local usage_day = format_integer(NOW / SECOND / DAY_S)

-- Adds `amount` to today's `counter` of `project`, and to that of the token `token_id` unless that is nil or ''.
local function count_usage(project, counter, amount, token_id)
  increment_counter('usage:' .. (project or OPERATOR_PROJECT) .. ':' .. usage_day, counter, amount, USAGE_TTL_S)
  if token_id and token_id ~= '' then
    increment_counter('usage:' .. project .. '/' .. token_id .. ':' .. usage_day, counter, amount, USAGE_TTL_S)
  end
end

local cached_tokens = {}

-- Returns the record of `token_id` (auth/principal.py), or an empty table.
local function load_token(token_id)
  if not cached_tokens[token_id] then
    cached_tokens[token_id] = cjson.decode(call('HGET', PREFIX .. TOKENS_KEY, token_id) or '{}')
  end
  return cached_tokens[token_id]
end

local token_job_deltas = {} -- Token id -> the change in its number of open jobs that is not written yet.

local function flush_token_job_counts()
  for token_id, delta in pairs(token_job_deltas) do
    if call('HINCRBY', PREFIX .. 'unfinished', token_id, format_integer(delta)) <= 0 then
      call('HDEL', PREFIX .. 'unfinished', token_id)
    end
  end
end

local function update_token_job_count(token_id, delta)
  token_job_deltas[token_id] = (token_job_deltas[token_id] or 0) + delta
  deferred_writes[flush_token_job_counts] = true
end

-- Returns the number of open jobs of `token_id`, including the changes that this script has made.
local function get_token_job_count(token_id)
  return tonumber(call('HGET', PREFIX .. 'unfinished', token_id) or 0) + (token_job_deltas[token_id] or 0)
end

-- Returns the time that one job consumes, the burst window, and until when the rate is consumed; nil without a rate.
local function get_rate_state(token_id)
  local token = load_token(token_id)
  if not token.rate_jobs then return nil end
  local burst_window = token.rate_s * SECOND
  local consumed_until = math.max(NOW, tonumber(call('GET', PREFIX .. 'spent:' .. token_id) or 0))
  return burst_window / token.rate_jobs, burst_window, consumed_until
end

-- Returns how many more jobs `token_id` may submit now, the seconds until it may submit one more than that, and a
-- message that names the limit. With `ignores_rate`, only the limit on open jobs applies.
local function get_remaining_quota(token_id, ignores_rate)
  local token = load_token(token_id)
  local quota, retry_after_s, message = math.huge, 1, nil
  if token.max_open then
    quota = token.max_open - get_token_job_count(token_id)
    message = 'This token may have ' .. token.max_open .. ' unfinished jobs.'
  end
  local job_cost, burst_window, consumed_until = get_rate_state(token_id)
  if job_cost and not ignores_rate then
    local rate_quota = math.floor((NOW + burst_window - consumed_until) / job_cost + 1e-6)
    if rate_quota < quota then
      quota = rate_quota
      message = 'This token may submit ' .. token.rate .. '.'
      retry_after_s = (consumed_until + (math.max(quota, 0) + 1) * job_cost - burst_window - NOW) / SECOND
    end
  end
  return math.max(quota, 0), retry_after_s, message
end

-- Counts `job_count` jobs against the rate of `token_id`. Returns the time at which the last one is within the rate.
local function consume_quota(token_id, job_count)
  local job_cost, burst_window, consumed_until = get_rate_state(token_id)
  if not job_cost then return NOW end
  consumed_until = consumed_until + job_count * job_cost
  call('SET', PREFIX .. 'spent:' .. token_id, format_integer(consumed_until),
    'PXAT', format_integer(consumed_until / 1000 + 1))
  return consumed_until - burst_window
end
