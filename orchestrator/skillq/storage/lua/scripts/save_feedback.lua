-- Store labelled requests for a project, and evict the oldest past the limit.
--
-- ARGV: project, then for each request: its hash, its label as JSON, '1' if a person gave the label.
-- Invariant: a person's label is replaced only by another label from a person.
local MAX_LABELS, LABEL_TTL_S = 5000, 400 * 86400
local project = ARGV[1]
local labels_key, eviction_order_key = PREFIX .. FEEDBACK_PREFIX .. project, PREFIX .. FEEDBACK_ORDER_PREFIX .. project

require_free_memory(0)
for i = 2, #ARGV, 3 do
  local request_hash, label_json, is_by_person = ARGV[i], ARGV[i + 1], ARGV[i + 2] == '1'
  local stored_json = call('HGET', labels_key, request_hash)
  if stored_json ~= label_json and (is_by_person or not (stored_json and cjson.decode(stored_json).by_person)) then
    call('HSET', labels_key, request_hash, label_json)
    -- Doubling the time of a person's label makes all of the agent's labels be evicted before it.
    call('ZADD', eviction_order_key, format_integer(is_by_person and 2 * NOW or NOW), request_hash)
    call('HSET', PREFIX .. 'project:' .. project, 'learned', format_integer(NOW))
  end
end
for _, request_hash in ipairs(call('ZRANGE', eviction_order_key, 0, -MAX_LABELS - 1)) do
  call('HDEL', labels_key, request_hash)
  call('ZREM', eviction_order_key, request_hash)
end
call('EXPIRE', labels_key, LABEL_TTL_S)
return call('EXPIRE', eviction_order_key, LABEL_TTL_S)
