-- Make a token invalid. Its record stays in `tokens`, because jobs and audit entries refer to it.
-- uses: quotas_and_audit
--
-- ARGV: token id, project, token hash, record as JSON with `revoked_at` set.
-- Invariant: a repeated call finds its own record, and writes no second audit entry.

local token_id, project, token_hash, record = unpack(ARGV)
if call('HGET', PREFIX .. 'tokens', token_id) == record then return end

call('HSET', PREFIX .. 'tokens', token_id, record)
call('DEL', PREFIX .. 'bearer:' .. token_hash)
append_audit_entry(project, token_id, 'token', 'detail', 'revoked')
