-- Finds out whether any worker can run a version. It only reads.
-- uses: loaders
--
-- The reasons are those of `BlockerReason` in jobs/blockers.py.

-- Returns whether the sorted set `key` (without PREFIX) holds a worker whose registration has not expired.
local function has_live_registration(key)
  return call('ZCOUNT', PREFIX .. key, format_integer(NOW), '+inf') > 0
end

local function has_live_worker()
  for _, report_json in ipairs(call('HVALS', PREFIX .. WORKER_REPORTS_KEY)) do
    local valid_until = tonumber(string.match(report_json, '%d+')) -- A report begins with its `until_us`.
    if valid_until > NOW then return true end
  end
  return false
end

local function is_runnable(digest)
  local skill = load_skill(digest)
  if skill.kind == 'function' then return has_live_registration('served:' .. digest) end
  return has_live_registration((needs_sandbox(skill) and 'sandboxes:' or 'workers:') .. (skill.domain or ''))
end

-- Returns the digests of the versions of `name` that can take over a function's job: the latest first, a canary last.
local function list_runnable_versions(name)
  local latest_digest = call('HGET', PREFIX .. 'names', name)
  local canary_digest = (load_canary(name) or {}).canary
  local candidates = {}
  if latest_digest then
    candidates[1] = latest_digest
    for _, digest in ipairs(call('HVALS', PREFIX .. 'versions:' .. name)) do
      if digest ~= latest_digest and digest ~= canary_digest and load_skill(digest).kind == 'function' then
        candidates[#candidates + 1] = digest
      end
    end
  end
  candidates[#candidates + 1] = canary_digest

  local runnable = {}
  for _, digest in ipairs(candidates) do
    local is_rolled_back = call('HGET', PREFIX .. 'release:' .. name, digest) == 'rolled back'
    if load_skill(digest).kind ~= 'workflow' and not is_rolled_back and is_runnable(digest) then
      runnable[#runnable + 1] = digest
    end
  end
  return runnable
end

-- Returns the reason why no worker can run `digest` and a detail for the message, or nil if a worker can.
local function find_blocker(digest)
  local skill = load_skill(digest)
  if skill.kind == 'workflow' then return not has_live_worker() and 'no_worker' or nil end
  if is_runnable(digest) then return nil end
  local has_worker = has_live_registration('workers:' .. (skill.domain or ''))
  if skill.kind == 'function' and (has_worker or list_runnable_versions(skill.name)[1]) then return 'no_function' end
  if not has_worker then return 'no_worker' end
  return 'no_sandbox', call('GET', PREFIX .. 'sandbox_problem:' .. skill.domain)
end

-- Returns the fields of `Blocker` in jobs/blockers.py for the version `digest`.
local function describe_blocker(digest, reason, detail)
  local skill = load_skill(digest)
  return {reason = reason, detail = detail or '', skill = skill.name, version = skill.version, domain = skill.domain}
end
