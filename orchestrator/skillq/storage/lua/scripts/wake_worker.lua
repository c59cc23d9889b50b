-- Signals a worker's idle slots and its workflow runner, on the channels that only this worker waits on.
--
-- ARGV: the worker's name, the number of slots to signal.
-- Returns nil. Signals that no thread takes expire.

local SIGNAL_TTL_S = 2

local function send_signals(channel, signal_count)
  local key = PREFIX .. WAKEUP_PREFIX .. channel
  for _ = 1, signal_count do call('LPUSH', key, '1') end
  call('EXPIRE', key, SIGNAL_TTL_S)
end

local worker, slot_count = ARGV[1], tonumber(ARGV[2])
send_signals('@' .. worker, slot_count)
send_signals(WORKFLOW_CHANNEL .. worker, 1)
return nil
