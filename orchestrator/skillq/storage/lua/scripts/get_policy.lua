-- Reads the cluster policy. It takes no arguments, and only reads.
--
-- Returns the names and values of its fields, alternating.

return call('HGETALL', PREFIX .. POLICY_KEY)
