-- Reads the records of a job's at-most-once calls. It only reads.
-- uses: call_records
--
-- ARGV: the id of the outermost caller.
-- Returns each `CallRecord` as JSON, in any order.

local reply = {}
for _, record_json in pairs(read_call_records(ARGV[1])) do reply[#reply + 1] = record_json end
return reply
