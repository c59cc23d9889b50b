-- Store a new token's record. Only the hash of the token reaches Redis.
-- uses: quotas_and_audit
--
-- ARGV: token id, project, token hash, record as JSON, expiry in Unix seconds or '' for none.
-- Invariant: a repeated call finds its own record, and writes no second audit entry.

local token_id, project, token_hash, record, expires_at_s = unpack(ARGV)
if call('HGET', PREFIX .. 'tokens', token_id) == record then return end

local token_key = PREFIX .. 'bearer:' .. token_hash
call('HSET', PREFIX .. 'tokens', token_id, record)
call('HSET', token_key, 'record', record)
if expires_at_s ~= '' then call('EXPIREAT', token_key, expires_at_s) end
append_audit_entry(project, token_id, 'token', 'detail', 'created')
