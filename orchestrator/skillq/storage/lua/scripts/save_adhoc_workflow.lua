-- Store an ad-hoc workflow under its digest. It gets no name, and is deleted as a retired version is.
--
-- ARGV: project, digest, policy JSON, manifest JSON, packed bundle.
-- Returns nothing. Raises FORBIDDEN, or OVERLOADED if Redis has no memory for it.
-- Invariant: nothing is stored for a project whose ad-hoc workflows the operator has not enabled.

local project, digest, policy, manifest, bundle = unpack(ARGV)

if call('HGET', PREFIX .. 'project:' .. project, 'adhoc') ~= '1' then
  raise_error('FORBIDDEN', 'Ad-hoc workflows are off. The operator turns them on with: skillq projects set ' ..
    project .. ' --adhoc on')
end
require_free_memory(#manifest + #bundle)
call('HSET', PREFIX .. 'skill:' .. digest, 'policy', policy, 'manifest', manifest, 'bundle', bundle)
call('ZADD', PREFIX .. 'retired', format_integer(NOW), digest)
