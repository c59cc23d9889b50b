-- Withdraw a canary, or withdraw the latest version and replace it with another.
-- uses: release_actions
--
-- ARGV: skill name, digest to withdraw, digest of the new latest version ('' when withdrawing a canary),
--       start time of the evaluated stage ('' for any), actor as JSON, detail for the history,
--       the detail for administrators and the skill's own project ('' if it is the same).
-- Returns 1, or 0 if the digest is neither the canary nor the latest version, or if that stage has ended.
local name, digest, stage, actor, detail = ARGV[1], ARGV[2], ARGV[4], cjson.decode(ARGV[5]), ARGV[6]
local target_digest = ARGV[3] ~= '' and ARGV[3] or nil
local private_detail = ARGV[7] ~= '' and ARGV[7] or nil
local release_key = PREFIX .. 'release:' .. name
local is_canary = is_canary_version(name, digest)
local replaces_latest = target_digest and call('HGET', PREFIX .. 'names', name) == digest
if not (is_current_stage(name, stage) and (is_canary or replaces_latest)) then return 0 end
if target_digest and is_abandoned(target_digest) then
  raise_error('CONFLICT', 'No worker has that version of ' .. name .. '. Start one with its code first.')
end

if is_canary then
  end_canary(name, 'rolled back')
else
  call('HSET', release_key, digest, 'rolled back')
end
if target_digest then
  -- The versions between the target and the withdrawn one are rolled back too.
  local skipped_digests = string.match(table.concat(get_previous_digests(name), ' '), '^(.-)' .. target_digest)
  for _, skipped_digest in ipairs(split_words(skipped_digests)) do
    call('HSET', release_key, skipped_digest, 'rolled back')
  end
  switch_latest_version(target_digest)
end
append_release_event(digest, 'rolled back', actor.by, detail)
if private_detail then
  local history_key = PREFIX .. 'history:' .. name
  local event_json = call('LINDEX', history_key, 0)
  call('LSET', history_key, 0, '{"private_detail":' .. cjson.encode(private_detail) .. ',' .. string.sub(event_json, 2))
end
audit_release_action(actor, 'rollback', name, digest)
return 1
