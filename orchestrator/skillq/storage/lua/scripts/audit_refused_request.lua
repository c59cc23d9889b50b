-- Write one audit entry for refused requests, and count them in the project's usage.
-- uses: quotas_and_audit
--
-- ARGV: project, token id, skill, error code, error message, number of requests, nonce.
-- Records nothing when Redis is nearly full.
-- Invariant: a call that is repeated with its nonce, because the reply was lost, records nothing.

local NONCE_TTL_S = 60
local MAX_MEMORY_FRACTION = 0.9

local project, token_id, skill, code, message, request_count, nonce = unpack(ARGV)
if get_free_bytes(MAX_MEMORY_FRACTION) < 0 then return end
if not call('SET', PREFIX .. 'refusal:' .. nonce, 1, 'NX', 'EX', NONCE_TTL_S) then return end
append_audit_entry(project, token_id, 'refusal', 'skill', skill, 'code', code, 'detail', message, 'jobs', request_count)
count_usage(project, 'refused', tonumber(request_count), token_id)
