-- Registers the domains and the functions that a worker serves.
-- uses: catalog_versions
--
-- ARGV: the worker's name, the duration of the registration in seconds (0 removes it), its domains separated by spaces,
--       why it cannot create a sandbox or '', then the digests of its functions.
-- Returns the number of those digests that the catalog does not have.
-- Invariant: a name does not stay on a version whose workers have all gone while a worker serves another version,
-- unless that version lacks one of its guards.

local worker, ttl_s = ARGV[1], tonumber(ARGV[2])
local domains = split_to_set(ARGV[3])
local sandbox_problem = ARGV[4]

-- Adds the worker to the sorted set `key`, and removes the expired registrations.
local function add_registration(key)
  call('ZADD', PREFIX .. key, format_integer(NOW + ttl_s * SECOND), worker)
  call('ZREMRANGEBYSCORE', PREFIX .. key, '-inf', format_integer(NOW))
  if ttl_s > 0 then call('EXPIRE', PREFIX .. key, math.ceil(ttl_s)) end
end

-- Records that the function `name` has a worker for `digest`, and makes that the latest if the latest has none left.
local function mark_version_served(name, digest)
  local is_first_worker = call('HSET', PREFIX .. SKILL_PREFIX .. digest, 'was_served', '1') == 1
  if is_first_worker and load_canary(name) then bump_catalog_revision() end -- Its canary can now get jobs.
  local latest_digest = call('HGET', PREFIX .. 'names', name)
  if not latest_digest or latest_digest == digest or not is_abandoned(latest_digest) then return end
  if get_withdrawal_reason(digest) == 'rolled back' then return end
  if removes_guard(load_skill(latest_digest), load_skill(digest)) then return end
  switch_latest_version(digest)
  append_release_event(digest, 'promoted', 'skillq', 'The workers of the version before it have all gone.')
end

for domain in pairs(domains) do
  add_registration('workers:' .. domain)
  if sandbox_problem == '' then
    add_registration('sandboxes:' .. domain)
  else
    call('ZREM', PREFIX .. 'sandboxes:' .. domain, worker)
    call('SET', PREFIX .. 'sandbox_problem:' .. domain, sandbox_problem, 'EX', math.ceil(ttl_s) + 1)
  end
end

local unknown_count = 0
for index = 5, #ARGV do
  local digest = ARGV[index]
  local skill = load_skill(digest)
  if not skill.name then unknown_count = unknown_count + 1 end
  if skill.name and domains[skill.domain] then
    add_registration('served:' .. digest)
    if ttl_s > 0 then mark_version_served(skill.name, digest) end
  else
    call('ZREM', PREFIX .. 'served:' .. digest, worker)
  end
end
return unknown_count
