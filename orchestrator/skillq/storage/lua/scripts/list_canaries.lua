-- Read canaries with their counters.
-- uses: loaders catalog_versions
--
-- ARGV: skill names, or none for all canaries.
-- Returns the current time, then for each canary: {skill name, its record as JSON, the counters of the current stage,
-- the stable version's overall counters, 1 if it is a function whose workers have all stopped and else 0}.
local names = ARGV[1] and ARGV or call('HKEYS', PREFIX .. 'trials')
local reply = {format_integer(NOW)}
for _, name in ipairs(names) do
  local canary = load_canary(name)
  if canary then
    reply[#reply + 1] = {
      name,
      cjson.encode(canary),
      call('HGETALL', PREFIX .. CANARY_COUNTERS_PREFIX .. name),
      call('HGETALL', PREFIX .. 'stats:' .. name .. '@' .. load_skill(canary.stable).version),
      is_abandoned(canary.canary) and 1 or 0,
    }
  end
end
return reply
