-- The start of every script: the key layout, the format check, the clock, memory limits and deferred writes.
--
-- PREFIX, DATABASE and the constants of storage/keys.py and storage/script_constants.py come from Python.
-- storage/script_loader.py states the rules that a library must follow.
-- Times are microseconds on Redis's clock unless their name ends in a unit. No other clock is used.
-- Invariant: no script reads or writes data of a newer format than FORMAT.
--
-- Each key starts with PREFIX. The last column says what deletes the key or its entries. "sweep" is
-- process_due_timers.lua, "update" is commit_workflow_update.lua, and
-- "expires when final" means that the job's retention applies.
--
-- Cluster
-- format              string  version of this layout                                         permanent
-- retention           hash    cluster policy (policy.py); until when to export spans         permanent
-- pushes              string  last message sequence number                                   permanent
-- watch               hash    time of the last sweep; grace period after an outage;          permanent
--                             retention cursors; last start without an append-only file
-- room                string  cached number of bytes that may still be submitted             expires
--
-- Catalog
-- revision            string  changes whenever the catalog does                              permanent
-- names               hash    name -> digest of its latest version                           skill removal
-- versions:NAME       hash    version -> digest                                              sweep
-- aliases             hash    normalized name or alias -> the names that have it             skill removal
-- former              hash    normalized name or alias -> the source it was removed from     permanent
-- workflows           set     names that are workflows                                       skill removal
-- domains             set     every domain that was ever published                           permanent
-- skill:DIGEST        hash    manifest, bundle, and the execution policy that scripts read   sweep
-- retired             zset    digest -> since when no name resolves to it                    sweep
-- open                hash    digest -> number of unfinished jobs                            finish_job
-- pace                hash    digest -> moving average of its runtime in seconds             sweep
-- history:NAME        list    release events: published, canary, rolled back, removed        capped
-- release:NAME        hash    previous latest digests; withdrawn digests                     skill removal
-- pins:NAME           hash    project -> its default version                                 skill removal
-- trials              hash    name -> its canary, as JSON                                    end_canary
-- tally:NAME          hash    outcome counters of canary and stable version in this stage    end_canary
-- spares:DIGEST       set     a canary's open jobs that can fall back to the stable version  finish_job
-- workers:DOMAIN      zset    worker -> when its registration for the domain expires         expires
-- sandboxes:DOMAIN    zset    the same, for workers that can create a sandbox                expires
-- sandbox_problem:DOMAIN  string  why a worker of the domain cannot create a sandbox         expires
-- stranded:DIGEST     hash    since when no running worker can run the version, and why      expires
-- served:DIGEST       zset    worker -> when its registration for the function expires       expires
--
-- Jobs
-- job:ID              hash    the job record; loaders.lua lists its fields                   expires when final
-- data:ID             hash    input, context, in:FILE, out:FILE, outcome, progress;          expires when final
--                             for workflows and steps: pins, state, links to files;
--                             spare (the input for the stable fallback version);
--                             secrets (writeOnly values it may hold); once:KEY (call records)
-- seen:HASH           string  content key -> job id                                          expires
-- key:HASH            string  idempotency key -> job id and request fingerprints             expires with its job
-- jobs:STATUS         zset    job id -> when it entered that status                          sweep; expires
-- jobs:STATUS@NAME    zset    the same for one project other than the operator's             finish_job; expires
-- jobs:STATUS/SKILL   zset    the same for one skill's finished jobs                         finish_job; expires
-- due                 zset    id of a scheduled job -> when to queue it                      sweep, finish_job
-- deadlines           zset    job id -> when it must have started                            claim, finish_job
-- timeouts            zset    id of a workflow or step -> when it must have ended            set_status
-- inbox:ID            list    result messages for a waiting client                           expires
--
-- Queues
-- skillq.DOMAIN[:N]   list    the Celery queue; N = 2 * priority + (1 if slow)               update_subqueue_index
-- held:SUBQUEUE       list    messages of a constrained subqueue                             update_subqueue_index
-- queued:SUBQUEUE     zset    job id -> sequence number of its one valid message             remove_from_subqueue
-- lanes               zset    non-empty subqueue -> when it was last claimed from            update_subqueue_index
-- bell:CHANNEL        list    wake-up signal for one consumer. The channels are DOMAIN       expires
--                             (a slot), @WORKER (that worker's slots), DOMAIN^N (a nested
--                             call slot), DOMAIN! (a short job slot), # (a workflow runner)
--                             and #WORKER (that worker's workflow runner)
--
-- Leases
-- leases              zset    lease token -> when it expires                                 end_lease
-- lease:TOKEN         hash    the jobs claimed under it, and the limits that they occupy     end_lease
-- running:NAME        set     lease tokens that count against a concurrency limit            end_lease
-- last_try:WORKER     string  lease token of the worker's job that is on its last attempt    end_lease
-- starts:NAME         list    recent start times under a rate limit                          expires
--
-- Workflows and calls
-- children:ID         set     the job's unfinished children                                  finish_job
-- asks:ID             zset    descendant that waits for approval -> since when               finish_job
-- news:ID             list    result keys of finished steps that the workflow has not read   update, finish_job
-- advancing           zset    workflow id -> from when a worker may advance it               update, finish_job
-- run:ID              hash    result key -> a step's result; states of nested workflows      expires when final
-- files:ID            hash    SHA-256 -> a file that steps pass on                           expires when final
-- values:ID           hash    hash -> a large value that a request's steps share             expires when final
-- untraced:ID         list    a request's finished descendants that family:ID omits          expires when final
-- expiring            hash    root job id -> progress of expiring its untraced descendants   sweep
--
-- Large files
-- filestore           hash    location and size threshold of the blob store                  permanent
-- blobs               zset    blob URL -> when to check whether it is still referenced       blob collection
-- blob:URL            set     the keys that reference the blob                               blob collection
--
-- Traces and statistics
-- spans               list    finished jobs that await export to OpenTelemetry               capped; expires
-- trace:ID            list    a job's attempts, approvals and decisions                      expires when final
-- family:ID           list    a request's first descendants, then its first later failures   expires when final
-- ask:ID              hash    an agent's trace of one request                                expires
-- stats:NAME@VERSION  hash    outcomes, durations, error codes, invalid fields, rounds       expires after its version
-- runs:DIGEST         list    outcomes and input features of recent jobs                     capped; expires
-- profiling           set     digests with enough new samples for another profile            profiling; expires
-- hints               hash    digest -> the hints that its profile produced                  sweep
-- log:PROJECT:NAME    list    a project's latest calls, with their request texts             capped; expires
-- tunings:PROJECT     hash    name -> the project's overrides for it                         permanent
-- tuning              set     "PROJECT NAME" of each running tuning experiment               end of the experiment
-- after:PROJECT:NAME  list    start time of that experiment, then the calls since            end of the experiment
-- lessons:PROJECT     hash    request hash -> feedback: its correct and incorrect skills     capped; expires
-- learned:PROJECT     zset    the same hashes -> when the feedback was saved                 capped; expires
-- meter:DOMAIN        hash    histograms of waits and runtimes; sandbox start counts         permanent
-- pulse               list    metric samples: each domain's queue depth and counters         capped; expires
-- roster              hash    worker -> its latest status report                             status report; expires
--
-- Search, notes and projects
-- search              hash    cached search terms of every skill                             expires
-- vectors:MODEL       hash    manifest hash -> its embedding                                 search; expires
--                             vectors:MODEL:PROJECT has those of a project's requests
-- note:KEY            string  a conversation, or a user's preferences                        expires
-- project:NAME        hash    the project's settings                                         permanent
--                             its field `learned` is the revision of the project's feedback
-- tokens              hash    token id -> its record; a job has the id as `bearer`           permanent
-- bearer:SHA          hash    the same record, under the hash of a valid token               revocation; expires
-- granted             set     name patterns for which some worker has had grants             permanent
-- unfinished          hash    token id -> number of its open jobs                            finish_job
-- spent:TOKEN         string  until when the token has consumed its rate limit               expires
-- upload:PROJECT:SHA  hash    an uploaded file that no job has taken yet                     expires
-- uploaded:PROJECT    string  bytes of recent uploads                                        expires
-- webhooks            zset    final job id -> time of its next webhook delivery              delivery
-- audit:PROJECT:KIND  stream  the project's audit entries                                    capped; expires
-- usage:PROJECT:DAY   hash    job counts and runtime; usage:PROJECT/TOKEN:DAY for one token  expires
-- refusal:NONCE       string  marks a rejection as audited, in case the call is repeated     expires
--
-- Schedules
-- schedules           hash    schedule key -> its definition                                 delete_schedule
-- schedules:next      zset    schedule key -> its next firing                                delete_schedule
-- schedules:last      hash    schedule key -> its latest job's id, or its latest error       delete_schedule

-- Standard names for the keys whose stored spelling is not descriptive.
local POLICY_KEY = 'retention'
local MESSAGE_SEQUENCE_KEY = 'pushes'
local SWEEP_STATE_KEY = 'watch'
local SUBMIT_CAPACITY_KEY = 'room'
local MEAN_RUNTIME_KEY = 'pace'
local CANARIES_KEY = 'trials'
local SUBQUEUES_KEY = 'lanes'
local DUE_WORKFLOWS_KEY = 'advancing'
local METRIC_SAMPLES_KEY = 'pulse'
local WORKER_REPORTS_KEY = 'roster'
local CANARY_COUNTERS_PREFIX = 'tally:'
local FALLBACK_JOBS_PREFIX = 'spares:'
local PENDING_APPROVALS_PREFIX = 'asks:'
local COMPLETED_STEPS_PREFIX = 'news:'
local TRACED_DESCENDANTS_PREFIX = 'family:'
local DOMAIN_METRICS_PREFIX = 'meter:'
local FEEDBACK_PREFIX = 'lessons:'
local FEEDBACK_ORDER_PREFIX = 'learned:'

local FORMAT = 1
local SECOND = 1000000
local DAY_S = 86400
-- Fractions of maxmemory. Scripts may write past maxmemory, so accepted jobs drain long after submissions have stopped.
-- The second limit protects the host, which is sized for twice maxmemory.
local SUBMIT_MEMORY_FRACTION = 0.8
local CLAIM_MEMORY_FRACTION = 1.5
local CAPACITY_CACHE_MS = 20
local MAX_UNPACKED_VALUES = 4000

local call = redis.call

-- Aborts the script. RedisConfig.translate_error turns the reply into a SkillqError. Earlier writes are not undone.
local function raise_error(code, message)
  error({err = 'SKILLQ ' .. code .. ' ' .. message})
end

-- The values that these keys had when the script started. One MGET costs less than a GET in each hot script.
local initial_format, initial_revision, initial_submit_capacity =
  unpack(call('MGET', PREFIX .. 'format', PREFIX .. 'revision', PREFIX .. SUBMIT_CAPACITY_KEY))

if tonumber(initial_format or FORMAT) > FORMAT then
  raise_error('CONFLICT', 'This Redis holds skillq data in format ' .. initial_format ..
    ', and this release reads up to format ' .. FORMAT .. '. Upgrade skillq.')
end

local redis_time = call('TIME')
local NOW = redis_time[1] * SECOND + redis_time[2]

-- Lua's default conversion would print a large number with an exponent.
local function format_integer(number)
  return string.format('%d', number)
end

-- `text` may be nil or false.
local function split_words(text)
  local words = {}
  for word in string.gmatch(text or '', '%S+') do words[#words + 1] = word end
  return words
end

local function split_to_set(text)
  local set = {}
  for word in string.gmatch(text, '%S+') do set[word] = true end
  return set
end

local function is_job_id(text)
  return text and string.find(text, '^[%x-]+$') ~= nil
end

-- Returns the names and values of `fields` alternating, as HSET takes them.
local function flatten_fields(fields)
  local arguments, count = {}, 0
  for name, value in pairs(fields) do
    arguments[count + 1] = name
    arguments[count + 2] = value
    count = count + 2
  end
  return arguments
end

local function append_to_group(groups, key, entry)
  local group = groups[key]
  if group then group[#group + 1] = entry else groups[key] = {entry} end
end

-- Runs `command` on `key` as often as needed for all `arguments`, because Lua limits how many values it can unpack.
local function call_in_chunks(command, key, arguments)
  for first = 1, #arguments, MAX_UNPACKED_VALUES do
    call(command, key, unpack(arguments, first, math.min(first + MAX_UNPACKED_VALUES - 1, #arguments)))
  end
end

-- Returns the hash `key` (without PREFIX) as a table, or nil if it does not exist.
local function read_hash(key)
  local reply = call('HGETALL', PREFIX .. key)
  if not reply[1] then return nil end
  local fields = {}
  for index = 1, #reply, 2 do fields[reply[index]] = reply[index + 1] end
  return fields
end

-- Returns the first `max_count` members of the sorted set `key` (without PREFIX) whose score is at most `max_score`.
local function range_by_max_score(key, max_score, max_count)
  return call('ZRANGE', PREFIX .. key, '-inf', max_score, 'BYSCORE', 'LIMIT', '0', max_count)
end

local memory_info

-- Returns how many bytes Redis can allocate before it uses `fraction` of maxmemory. Negative if it uses more already.
local function get_free_bytes(fraction)
  memory_info = memory_info or call('INFO', 'memory')
  local max_bytes = tonumber(string.match(memory_info, '\nmaxmemory:(%d+)'))
  if max_bytes == 0 then return 2 ^ 50 end
  return math.floor(max_bytes * fraction) - tonumber(string.match(memory_info, 'used_memory:(%d+)'))
end

local function require_free_memory(byte_count)
  if get_free_bytes(SUBMIT_MEMORY_FRACTION) < byte_count then
    raise_error('OVERLOADED', 'Redis is nearly full. Try again later.')
  end
end

local submit_capacity

-- Returns how many bytes may still be submitted, or -1 if Redis is too full even to run accepted jobs.
-- The answer is cached in Redis, because INFO is slow.
local function get_submit_capacity()
  submit_capacity = submit_capacity or tonumber(initial_submit_capacity)
  if submit_capacity then return submit_capacity end
  if get_free_bytes(CLAIM_MEMORY_FRACTION) < 0 then
    submit_capacity = -1
  else
    submit_capacity = math.max(get_free_bytes(SUBMIT_MEMORY_FRACTION), 0)
    call('SET', PREFIX .. SUBMIT_CAPACITY_KEY, format_integer(submit_capacity), 'PX', CAPACITY_CACHE_MS)
  end
  return submit_capacity
end

-- Invalidates every cached route and catalog listing.
local function bump_catalog_revision()
  call('SET', PREFIX .. 'revision', format_integer(NOW))
end

local function get_redis_run_id()
  return string.match(call('INFO', 'server'), 'run_id:(%x+)')
end

-- Returns when this Redis process started, in whole seconds since the epoch.
local function get_redis_start_s()
  local server_info = call('INFO', 'server')
  return redis_time[1] - string.match(server_info, 'uptime_in_seconds:(%d+)')
end

-- The set of functions to call when the script returns. Each writes what the script has buffered for it, so that a
-- batch of jobs costs one command for each key. They run in any order, and must not defer further writes.
local deferred_writes = {}

-- script_loader.py passes every script's reply through this function.
local function flush_deferred_writes(reply)
  for flush in pairs(deferred_writes) do flush() end
  return reply
end

local counter_increments = {} -- Key -> field -> amount.
local counter_ttls = {}

local function flush_counters()
  for key, amounts in pairs(counter_increments) do
    for field, amount in pairs(amounts) do
      local is_new = call('HINCRBY', PREFIX .. key, field, format_integer(amount)) == amount
      if is_new and counter_ttls[key] then call('EXPIRE', PREFIX .. key, counter_ttls[key]) end
    end
  end
end

-- Adds `amount` to `field` of the hash `key` when the script returns. With `ttl_s`, each new field renews the expiry.
local function increment_counter(key, field, amount, ttl_s)
  local amounts = counter_increments[key]
  if not amounts then
    amounts = {}
    counter_increments[key] = amounts
    counter_ttls[key] = ttl_s
    deferred_writes[flush_counters] = true
  end
  amounts[field] = (amounts[field] or 0) + amount
end
