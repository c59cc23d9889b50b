-- Lists the versions with open jobs that the running workers cannot run, because they lack the code or a sandbox.
-- It takes no arguments.
-- uses: blockers subqueues
--
-- Returns for each {its digest, the `Blocker` as JSON, the subqueues that may hold its jobs, the digests of the
--                   versions that can take them over}.
-- Invariant: a version with open jobs that is no longer stranded loses stranded:DIGEST, so its timeout restarts.

local FIRST_WORKER_GRACE_S = 30

local function list_version_subqueues(digest)
  local domain = load_skill(digest).domain
  -- If the domain has a worker, that moves the jobs which it cannot run into the version's own subqueues.
  local includes_shared_subqueues = not has_live_registration('workers:' .. domain)
  local subqueues = {}
  for _, subqueue in ipairs(call('ZRANGE', PREFIX .. SUBQUEUES_KEY, 0, -1)) do
    local subqueue_domain, subqueue_digest = parse_subqueue_name(subqueue)
    local is_shared = subqueue_digest == '' and subqueue_domain == domain
    if subqueue_digest == digest or (includes_shared_subqueues and is_shared) then
      subqueues[#subqueues + 1] = subqueue
    end
  end
  return subqueues
end

-- Returns whether `digest` is a new latest version, whose first worker is probably being deployed.
local function awaits_first_worker(digest)
  local stranded_since = tonumber(call('HGET', PREFIX .. 'stranded:' .. digest, 'since') or NOW)
  return NOW - stranded_since < FIRST_WORKER_GRACE_S * SECOND and
    call('HGET', PREFIX .. 'names', load_skill(digest).name) == digest and
    call('HEXISTS', PREFIX .. SKILL_PREFIX .. digest, 'was_served') == 0
end

local reply = {}
for _, digest in ipairs(call('HKEYS', PREFIX .. 'open')) do
  local reason, detail
  if load_skill(digest).kind ~= 'workflow' then reason, detail = find_blocker(digest) end
  if reason == 'no_function' or reason == 'no_sandbox' then
    local candidates = {}
    if reason == 'no_function' and not awaits_first_worker(digest) then
      candidates = list_runnable_versions(load_skill(digest).name)
    end
    local blocker_json = cjson.encode(describe_blocker(digest, reason, detail))
    reply[#reply + 1] = {digest, blocker_json, list_version_subqueues(digest), candidates}
  else
    call('DEL', PREFIX .. 'stranded:' .. digest)
  end
end
return reply
