-- Publish and remove skills in one atomic step.
-- uses: quotas_and_audit loaders catalog_versions
--
-- ARGV: the options as JSON, then for each skill: digest, policy JSON, manifest JSON, bundle ('' if Redis should
--       already have it), and the changes since its latest version as a JSON list.
-- Options:
--   actor            `by` for the history; for a token, `project` and `bearer` for the audit log
--   project_source   for a token, the source prefix outside which it may not change names or aliases
--   dry_run          write nothing
--   take_over        a name may change its source
--   is_worker_start  a worker is registering its functions
--   canary_percent   new versions become canaries with this share of the calls
--   removed_names    skills to remove
-- Returns {status, the source that has the name or ''} for each skill. The statuses are:
--   new, updated, canary  it is published
--   unchanged             there is nothing to write
--   rolled back           this version was rolled back, and stays withdrawn
--   conflict              its version is published with another digest
--   guarded               a starting worker's code lacks a guard of the published function
--   invalid canary        its domain differs from the latest version's, or only one of the two is a workflow
--   taken                 another source has the name
--   reserved              the name, an alias or the digest is outside `project_source`; the owner is not disclosed
--   missing bundle        the bundle is needed after all, and nothing was written for any skill
-- Invariant: a digest always identifies the same code, and a version always identifies the same digest.

local options = cjson.decode(ARGV[1])
local actor = options.actor

local function is_within_source(source, parent_source)
  return string.sub(source .. '/', 1, #parent_source + 1) == parent_source .. '/'
end

-- A project must not receive calls that are meant for another source's name or alias, even after that is removed.
local function conflicts_with_other_source(policy)
  for _, alias in ipairs(policy.aliases) do
    local former_source = call('HGET', PREFIX .. 'former', alias)
    if former_source and not is_within_source(former_source, options.project_source) then return true end
    for _, name in ipairs(split_words(call('HGET', PREFIX .. 'aliases', alias))) do
      local source = load_skill(call('HGET', PREFIX .. 'names', name)).source
      if not is_within_source(source, options.project_source) then return true end
    end
  end
  return false
end

-- Returns the status if the upload must not be written, with the owner's source for 'taken'. Otherwise returns nil.
local function find_skip_status(upload, latest_digest)
  local digest, policy = upload.digest, upload.policy
  local key = PREFIX .. 'skill:' .. digest
  local latest = latest_digest and load_skill(latest_digest)
  local is_other_source = latest and not options.take_over and
    not is_within_source(latest.source, policy.source) and not is_within_source(policy.source, latest.source)

  if options.project_source and conflicts_with_other_source(policy) then return 'reserved' end
  -- An identical copy does not move the name to another source.
  if is_other_source and latest_digest == digest then return 'unchanged' end
  if is_other_source and not latest.yields then return 'taken', latest.source end
  -- Another source's skill with this digest was removed, but its jobs may still run.
  if options.project_source and call('EXISTS', key) == 1 and
    not is_within_source(load_skill(digest).source, options.project_source) then
    return 'reserved'
  end

  local version_digest = call('HGET', PREFIX .. 'versions:' .. policy.name, policy.version)
  if version_digest and version_digest ~= digest then return 'conflict' end
  if call('HGET', PREFIX .. 'release:' .. policy.name, digest) == 'rolled back' then return 'rolled back' end
  -- A repeated deployment must not end its own canary.
  local canary = load_canary(policy.name)
  if canary and canary.canary == digest then return 'unchanged' end
  if options.canary_percent and latest and latest_digest ~= digest and
    (latest.domain ~= policy.domain or (latest.kind == 'workflow') ~= (policy.kind == 'workflow')) then
    return 'invalid canary'
  end
  if latest_digest == digest and call('HGET', key, 'manifest') == upload.manifest_json then return 'unchanged' end
  if options.is_worker_start and version_digest == digest then
    if removes_guard(load_skill(digest), policy) then return 'guarded' end
    -- An old worker that restarts must not undo a deployment.
    if latest and latest_digest ~= digest then return 'unchanged' end
  end
  -- A changed signature or version has a new digest, which must keep the guards of the latest version too.
  if options.is_worker_start and latest and latest.kind == 'function' and removes_guard(latest, policy) then
    return 'guarded'
  end
  return nil
end

local function remove_skill(name)
  local latest_digest = call('HGET', PREFIX .. 'names', name)
  local skill = load_skill(latest_digest or '')
  if latest_digest then append_release_event(latest_digest, 'removed', actor.by) end
  end_canary(name)
  for _, project in ipairs(call('HKEYS', PREFIX .. 'pins:' .. name)) do
    call('HDEL', PREFIX .. 'project:' .. project, 'pin:' .. name)
  end
  call('DEL', PREFIX .. 'release:' .. name, PREFIX .. 'pins:' .. name)
  for _, alias in ipairs(skill.aliases or {}) do call('HSET', PREFIX .. 'former', alias, skill.source) end
  if remove_latest_pointer(name) then
    append_audit_entry(actor.project, actor.bearer, 'publish', 'skill', name, 'detail', 'removed')
  end
  for _, digest in ipairs(call('HVALS', PREFIX .. 'versions:' .. name)) do retire_version(digest) end
end

local function write_skill(upload)
  local digest, name, version = upload.digest, upload.policy.name, upload.policy.version
  local key = PREFIX .. 'skill:' .. digest
  local latest_digest = call('HGET', PREFIX .. 'names', name)
  -- The old policy is about to be overwritten, so its aliases are removed first.
  if latest_digest == digest then set_aliases(name, load_skill(digest).aliases, false) end
  local manifest_hash = string.sub(redis.sha1hex(upload.manifest_json), 1, 20)
  call('HSET', key, 'policy', upload.policy_json, 'manifest', upload.manifest_json, 'stamp', manifest_hash)
  if upload.bundle ~= '' then call('HSET', key, 'bundle', upload.bundle) end
  if is_abandoned(digest) then call('HDEL', key, 'was_served') end
  call('HSET', PREFIX .. 'versions:' .. name, version, digest)
  invalidate_skill(digest)
  call('PERSIST', PREFIX .. 'stats:' .. name .. '@' .. version)

  if options.canary_percent and latest_digest and latest_digest ~= digest then
    end_canary(name, 'superseded')
    call('HDEL', PREFIX .. 'release:' .. name, digest)
    call('ZREM', PREFIX .. 'retired', digest)
    start_canary_stage(name, {canary = digest, stable = latest_digest, percent = options.canary_percent})
    local detail = 'It gets ' .. options.canary_percent .. '% of the calls.'
    append_release_event(digest, 'canary', actor.by, detail, upload.changes_json)
  else
    switch_latest_version(digest)
    if latest_digest ~= digest or upload.changes_json ~= '[]' then
      append_release_event(digest, 'published', actor.by, nil, upload.changes_json)
    end
  end
  append_audit_entry(actor.project, actor.bearer, 'publish', 'skill', name, 'detail', version)
end

local reply, accepted_uploads = {}, {}
local total_bytes = 0
local lacks_bundle = false
for i = 2, #ARGV, 5 do
  local upload = {digest = ARGV[i], policy_json = ARGV[i + 1], policy = cjson.decode(ARGV[i + 1]),
    manifest_json = ARGV[i + 2], bundle = ARGV[i + 3], changes_json = ARGV[i + 4]}
  local latest_digest = call('HGET', PREFIX .. 'names', upload.policy.name)
  local status, owner_source = find_skip_status(upload, latest_digest)
  if not status then
    if not latest_digest then
      status = 'new'
    elseif options.canary_percent and latest_digest ~= upload.digest then
      status = 'canary'
    else
      status = 'updated'
    end
    local needs_bundle = upload.policy.kind ~= 'function' and call('EXISTS', PREFIX .. 'skill:' .. upload.digest) == 0
    if needs_bundle and upload.bundle == '' and not options.dry_run then
      status = 'missing bundle'
      lacks_bundle = true
    end
    accepted_uploads[#accepted_uploads + 1] = upload
    total_bytes = total_bytes + #upload.manifest_json + #upload.bundle
  end
  reply[#reply + 1] = {status, owner_source or ''}
end
if options.dry_run or lacks_bundle then return reply end
if total_bytes > 0 and get_free_bytes(SUBMIT_MEMORY_FRACTION) < total_bytes and not options.is_worker_start then
  raise_error('OVERLOADED', 'Redis has no room for these skills. Raise its maxmemory, or run `skillq jobs purge`.')
end

call('SET', PREFIX .. 'format', FORMAT)
for _, name in ipairs(options.removed_names or {}) do remove_skill(name) end
for _, upload in ipairs(accepted_uploads) do write_skill(upload) end
return reply
