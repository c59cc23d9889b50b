-- Reads the current Result of jobs, and subscribes an inbox to those that are unfinished.
-- uses: loaders
--
-- ARGV: an inbox address or '', then job ids.
-- Returns a Result as JSON for each id, or '' if there is no such job. It stops early once it exceeds MAX_REPLY_BYTES.
-- Invariant: a job is either returned as final or subscribed to, so no result is missed between a read and a push.

local MAX_REPLY_BYTES = 8 * 1048576
local MAX_INBOXES = 8

local address = ARGV[1]

-- For a queued job that no worker can run, the progress message says why.
local function get_progress_json(job)
  local problem = job.status == 'queued' and call('HGET', PREFIX .. 'stranded:' .. job.digest, 'message')
  if problem then return cjson.encode({message = problem}) end
  return call('HGET', PREFIX .. JOB_DATA_PREFIX .. job.id, 'progress') or 'null'
end

-- Adds `address` to the `inboxes` of the job `id`. The oldest address is dropped first, and its waiter still polls.
local function subscribe_inbox(id, inboxes)
  if split_to_set(inboxes or '')[address] then return end
  local addresses = split_words(inboxes)
  addresses[#addresses + 1] = address
  local first_kept = math.max(1, #addresses - MAX_INBOXES + 1)
  call('HSET', PREFIX .. JOB_PREFIX .. id, 'inboxes', table.concat(addresses, ' ', first_kept))
end

local function get_result_json(id)
  local status, skill_name, version, attempts, inboxes, digest =
    unpack(call('HMGET', PREFIX .. JOB_PREFIX .. id, 'status', 'skill', 'version', 'attempts', 'inboxes', 'digest'))
  if not status then return '' end
  local job = {id = id, status = status, skill = skill_name, version = version, attempts = attempts, digest = digest}
  if FINAL_STATUSES[status] then return encode_result(job, call('HGET', PREFIX .. JOB_DATA_PREFIX .. id, 'outcome')) end
  if address ~= '' then subscribe_inbox(id, inboxes) end
  return encode_result(job, '{"progress":' .. get_progress_json(job) .. '}')
end

local reply, byte_count = {}, 0
for index = 2, #ARGV do
  local result_json = get_result_json(ARGV[index])
  reply[#reply + 1] = result_json
  byte_count = byte_count + #result_json
  if byte_count > MAX_REPLY_BYTES then break end
end
return reply
