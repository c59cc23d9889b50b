-- Maintains which version a name resolves to, its canary, and its release history.
-- uses: loaders
--
-- Invariant: every change to what a name resolves to also changes the catalog revision.

local MAX_HISTORY_ENTRIES = 500
local MAX_PREVIOUS_DIGESTS = 10
local STATISTICS_TTL_S = 400 * DAY_S

-- Adds `event` to the history of the skill that has the version `digest`. `changes_json` is a JSON list, or nil.
local function append_release_event(digest, event, actor, detail, changes_json)
  local skill = load_skill(digest)
  local key = PREFIX .. 'history:' .. skill.name
  local entry_json =
    cjson.encode({us = format_integer(NOW), event = event, version = skill.version, by = actor, detail = detail})
  call('LPUSH', key, '{"changes":' .. (changes_json or '[]') .. ',' .. string.sub(entry_json, 2))
  call('LTRIM', key, 0, MAX_HISTORY_ENTRIES - 1)
end

-- Returns 'rolled back', 'superseded' for a canary that never finished, or false.
local function get_withdrawal_reason(digest)
  return call('HGET', PREFIX .. 'release:' .. (load_skill(digest).name or ''), digest)
end

-- Adds `name` to each of `aliases` if `is_present`, and otherwise removes it from them.
local function set_aliases(name, aliases, is_present)
  for _, alias in ipairs(aliases or {}) do
    local names = {}
    for _, other_name in ipairs(split_words(call('HGET', PREFIX .. 'aliases', alias))) do
      if other_name ~= name then names[#names + 1] = other_name end
    end
    if is_present then names[#names + 1] = name end
    if names[1] then
      call('HSET', PREFIX .. 'aliases', alias, table.concat(names, ' '))
    else
      call('HDEL', PREFIX .. 'aliases', alias)
    end
  end
end

-- Lets a sweep delete `digest` after the failure retention, unless it is needed then.
local function retire_version(digest)
  call('ZADD', PREFIX .. 'retired', format_integer(NOW), digest)
end

-- Makes `name` resolve to nothing, and returns whether it had a latest version.
-- A version with a derived number is retired. One that its author numbered can still be pinned.
local function remove_latest_pointer(name)
  local digest = call('HGET', PREFIX .. 'names', name)
  if not digest then return false end
  local skill = load_skill(digest)
  set_aliases(name, skill.aliases, false)
  if skill.derived then retire_version(digest) end
  call('HDEL', PREFIX .. 'names', name)
  call('SREM', PREFIX .. 'workflows', name)
  bump_catalog_revision()
  return true
end

local function set_latest_pointer(digest)
  local skill = load_skill(digest)
  call('HSET', PREFIX .. 'names', skill.name, digest)
  set_aliases(skill.name, skill.aliases, true)
  call('ZREM', PREFIX .. 'retired', digest)
  if skill.kind == 'workflow' then
    call('SADD', PREFIX .. 'workflows', skill.name)
  else
    call('SADD', PREFIX .. 'domains', skill.domain)
  end
  bump_catalog_revision()
end

-- Stores `canary` for the skill `name` and resets its counters, so that both versions are compared over one period.
local function start_canary_stage(name, canary)
  canary.since = format_integer(NOW)
  cached_canaries[name] = canary
  call('HSET', PREFIX .. CANARIES_KEY, name, cjson.encode(canary))
  call('DEL', PREFIX .. CANARY_COUNTERS_PREFIX .. name)
  bump_catalog_revision()
end

-- Ends the canary of `name`, if it has one. `withdrawal_reason` is nil or false if the canary is promoted.
local function end_canary(name, withdrawal_reason)
  local canary = load_canary(name)
  if not canary then return end
  if withdrawal_reason then
    call('HSET', PREFIX .. 'release:' .. name, canary.canary, withdrawal_reason)
    if load_skill(canary.canary).derived then retire_version(canary.canary) end
  end
  cached_canaries[name] = false
  call('HDEL', PREFIX .. CANARIES_KEY, name)
  call('DEL', PREFIX .. CANARY_COUNTERS_PREFIX .. name)
  bump_catalog_revision()
end

-- Returns the rollback targets of `name`, the most recent first.
local function get_previous_digests(name)
  return split_words(call('HGET', PREFIX .. 'release:' .. name, 'before'))
end

-- Makes `digest` the latest version. The version that it replaces becomes a rollback target, unless it was withdrawn.
local function switch_latest_version(digest)
  local name = load_skill(digest).name
  local latest_digest = call('HGET', PREFIX .. 'names', name)
  if latest_digest ~= digest then
    local canary = load_canary(name)
    end_canary(name, canary and canary.canary ~= digest and 'superseded')
    if latest_digest then
      local previous_digests = {}
      if not get_withdrawal_reason(latest_digest) then previous_digests[1] = latest_digest end
      for _, previous_digest in ipairs(get_previous_digests(name)) do
        if previous_digest ~= digest and #previous_digests < MAX_PREVIOUS_DIGESTS then
          previous_digests[#previous_digests + 1] = previous_digest
        end
      end
      call('HSET', PREFIX .. 'release:' .. name, 'before', table.concat(previous_digests, ' '))
    end
    call('HDEL', PREFIX .. 'release:' .. name, digest)
  end
  remove_latest_pointer(name)
  set_latest_pointer(digest)
end

-- Returns whether a project pins exactly the version of `skill`.
local function is_pinned(skill)
  for _, pin in ipairs(call('HVALS', PREFIX .. 'pins:' .. (skill.name or ''))) do
    if pin == skill.version then return true end
  end
  return false
end

-- Returns whether `digest` has an open job, is pinned by a project, or is the next rollback target.
local function is_version_needed(digest)
  local skill = load_skill(digest)
  return call('HEXISTS', PREFIX .. 'open', digest) == 1 or is_pinned(skill) or
    get_previous_digests(skill.name or '')[1] == digest
end

local function delete_version(digest)
  local skill = load_skill(digest)
  local versions_key = PREFIX .. 'versions:' .. (skill.name or '')
  if call('HGET', versions_key, skill.version or '') == digest then call('HDEL', versions_key, skill.version) end
  if skill.name and call('HEXISTS', versions_key, skill.version) == 0 then
    call('EXPIRE', PREFIX .. 'stats:' .. skill.name .. '@' .. skill.version, STATISTICS_TTL_S)
  end
  call('UNLINK', PREFIX .. SKILL_PREFIX .. digest, PREFIX .. 'runs:' .. digest)
  call('HDEL', PREFIX .. MEAN_RUNTIME_KEY, digest)
  call('HDEL', PREFIX .. HINTS_KEY, digest)
  call('ZREM', PREFIX .. 'retired', digest)
  bump_catalog_revision()
end

-- Returns whether the policy `new` lacks a guard of `old`. A worker may run old code, so only the operator's commands
-- remove a guard from a function.
local function removes_guard(old, new)
  return (old.at_most_once and not new.at_most_once) or (old.confirm and not new.confirm) or
    (old.concurrency and not new.concurrency) or (old.rate and not new.rate)
end

-- Returns whether `digest` is a function that had workers and has none now.
local function is_abandoned(digest)
  return call('HEXISTS', PREFIX .. SKILL_PREFIX .. digest, 'was_served') == 1 and
    call('ZCOUNT', PREFIX .. 'served:' .. digest, format_integer(NOW), '+inf') == 0
end
