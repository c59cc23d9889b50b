-- The subqueues in which queued jobs wait, their Celery messages, and the wake-up signals for consumers.
-- uses: loaders
--
-- A subqueue is named "DOMAIN LEVEL" or "DOMAIN LEVEL CONSTRAINT", and a job stores that name in its field `lane`.
-- LEVEL is 2 * priority, plus 1 for slow jobs. A subqueue without a constraint is a list of the domain's Celery queue.
-- A constraint sets apart the jobs that not every slot may take now, so that they delay no other job. It consists of
--   DIGEST    for a version with a concurrency or rate limit, or one that some worker cannot run
--   DIGEST!   for a job on its last attempt after lost workers
--   ^N        alone or after one of those, for a job that N running skills wait for.
--
-- Invariant: a job is queued if and only if queued:SUBQUEUE contains it. Its message only points to it, and is valid
-- only while it carries the sequence number that is recorded there.

local SHORT_RUNTIME_S = 0.025
local MAX_LOST_ATTEMPTS = 3
local MAX_DROPPED_MESSAGES = 1000
local WAKEUP_TTL_S = '5'

local subqueue_keys = {}

-- Returns the key of the list that holds the messages of `subqueue`.
local function get_subqueue_key(subqueue)
  if not subqueue_keys[subqueue] then
    local domain, level, constraint = string.match(subqueue, '^(%S+) (%d+) ?(.*)$')
    local celery_queue = 'skillq.' .. domain .. (level == '0' and '' or ':' .. level)
    subqueue_keys[subqueue] = PREFIX .. (constraint == '' and celery_queue or 'held:' .. subqueue)
  end
  return subqueue_keys[subqueue]
end

-- Returns the domain of `subqueue`, and the digest of its constraint or ''.
local function parse_subqueue_name(subqueue)
  return string.match(subqueue, '^(%S+) %d+ ?(%x*)')
end

local function is_short_running(skill)
  return (skill.mean_runtime_s or 1) < SHORT_RUNTIME_S
end

-- Returns whether `job` fails if it loses one more worker.
local function is_last_attempt(job)
  return job.lost ~= nil and tonumber(job.lost) == MAX_LOST_ATTEMPTS - 1
end

-- Returns the subqueue for `job`, and whether that is constrained to its version. `is_unrunnable` forces that.
local function choose_subqueue(job, is_unrunnable)
  local skill = load_skill(job.digest)
  -- An at-most-once job occupies its slot until its claim is on disk.
  local is_slow = (skill.mean_runtime_s or 0) > SLOW_RUNTIME_S or skill.at_most_once
  local subqueue = string.format('%s %d', job.domain, 2 * job.priority + (is_slow and 1 or 0))
  local constraint = ''
  if is_last_attempt(job) then
    constraint = job.digest .. '!'
  elseif is_unrunnable or skill.concurrency or skill.rate then
    constraint = job.digest
  end
  local is_version_constrained = constraint ~= ''
  if job.callers then constraint = constraint .. '^' .. job.callers end
  if constraint ~= '' then subqueue = subqueue .. ' ' .. constraint end
  return subqueue, is_version_constrained
end

-- Returns the message for `job` in Celery's protocol 2.
local function build_celery_message(job, sequence_number)
  local ancestry = job.parent and '","parent_id":"' .. job.parent .. '","root_id":"' .. job.root or ''
  return '{"headers":{"id":"' .. job.id .. '","push":' .. sequence_number ..
    ',"task":"skillq.run","lang":"py","shadow":"' .. job.skill .. ancestry ..
    '"},"body":"[[],{},{}]","content-type":"application/json","content-encoding":"utf-8",' ..
    '"properties":{"delivery_tag":"' .. sequence_number .. '","delivery_info":{"exchange":"","routing_key":"skillq.' ..
    job.domain .. '"}}}'
end

-- Returns the job id and the sequence number of `message`, or nils if skillq did not write it.
local function parse_celery_message(message)
  local id, sequence_number = string.match(message, '^{"headers":{"id":"([%w-]+)","push":(%-?%d+),')
  return id, tonumber(sequence_number)
end

local pending_wakeups = {} -- The set of channels to signal when the script returns.

-- A channel holds at most one signal. The consumer that takes it signals again if more jobs are queued.
local function flush_wakeups()
  for channel in pairs(pending_wakeups) do
    local key = PREFIX .. WAKEUP_PREFIX .. channel
    if call('EXISTS', key) == 0 then
      call('LPUSH', key, '1')
      call('EXPIRE', key, WAKEUP_TTL_S)
    end
  end
end

-- Wakes one consumer of `channel`, which is usually a domain. With `call_depth`, also wakes a nested call slot.
local function wake_consumers(channel, call_depth)
  pending_wakeups[channel] = true
  if call_depth then pending_wakeups[channel .. '^' .. call_depth] = true end
  deferred_writes[flush_wakeups] = true
end

-- For each subqueue that this script has changed: 'empty', 'occupied' or 'unknown'.
local changed_subqueues = {}

local function has_queued_jobs(subqueue)
  local state = changed_subqueues[subqueue]
  if state == 'empty' or state == 'occupied' then return state == 'occupied' end
  local is_occupied = call('EXISTS', PREFIX .. 'queued:' .. subqueue) == 1
  if state then changed_subqueues[subqueue] = is_occupied and 'occupied' or 'empty' end
  return is_occupied
end

-- Adds the changed subqueues that have jobs to the index of subqueues, and deletes the others with their messages.
local function update_subqueue_index()
  for subqueue in pairs(changed_subqueues) do
    if has_queued_jobs(subqueue) then
      call('ZADD', PREFIX .. SUBQUEUES_KEY, 'NX', format_integer(NOW), subqueue)
    else
      call('ZREM', PREFIX .. SUBQUEUES_KEY, subqueue)
      call('UNLINK', get_subqueue_key(subqueue))
    end
    changed_subqueues[subqueue] = nil
  end
end

local function set_subqueue_state(subqueue, state)
  changed_subqueues[subqueue] = state
  deferred_writes[update_subqueue_index] = true
end

-- Puts `job` at the back of `subqueue`, or with `to_front` at its front. The caller stores `job.lane`.
local function push_to_subqueue(job, subqueue, to_front)
  local push_count = call('INCR', PREFIX .. MESSAGE_SEQUENCE_KEY)
  local sequence_number = format_integer(to_front and -push_count or push_count)
  job.lane = subqueue
  call('ZADD', PREFIX .. 'queued:' .. subqueue, sequence_number, job.id)
  call(to_front and 'RPUSH' or 'LPUSH', get_subqueue_key(subqueue), build_celery_message(job, sequence_number))
  set_subqueue_state(subqueue, 'occupied')
  wake_consumers(job.domain, job.callers)
  if is_short_running(load_skill(job.digest)) then wake_consumers(job.domain .. '!') end
end

-- Removes `job` from its subqueue. Its message stays in the list, and is no longer valid.
local function remove_from_subqueue(job)
  call('ZREM', PREFIX .. 'queued:' .. job.lane, job.id)
  set_subqueue_state(job.lane, 'unknown')
end

-- Returns the first job of `subqueue`, whose message is then at the right end of the list `list_key`.
-- Drops malformed, duplicate and invalid messages on the way.
-- Returns nil if the subqueue is empty, and false if there were too many messages to drop in one call.
local function peek_subqueue(subqueue, list_key)
  local members_key = PREFIX .. 'queued:' .. subqueue
  for _ = 1, MAX_DROPPED_MESSAGES do
    local first_member = call('ZRANGE', members_key, '0', '0', 'WITHSCORES')
    local first_id, first_sequence_number = first_member[1], tonumber(first_member[2])
    if not first_id then
      set_subqueue_state(subqueue, 'empty')
      return nil
    end
    local message = call('LINDEX', list_key, '-1')
    local id, sequence_number = parse_celery_message(message or '')
    local is_expected = id == first_id and sequence_number == first_sequence_number
    if is_expected or not message or (id and tonumber(call('ZSCORE', members_key, id)) == sequence_number) then
      local job = load_job(first_id)
      if job then
        -- If the job precedes the first valid message, its own message was lost, and is written again.
        if not is_expected then
          call('RPUSH', list_key, build_celery_message(job, format_integer(first_sequence_number)))
        end
        return job
      end
      call('ZREM', members_key, first_id) -- The job record was deleted by hand.
      set_subqueue_state(subqueue, 'unknown')
    else
      call('RPOP', list_key)
    end
  end
  return false
end
