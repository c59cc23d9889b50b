-- Replaces the record of an at-most-once call.
-- uses: call_records
--
-- ARGV: the id of the outermost caller, the call's key, the `CallRecord` as JSON.
-- Returns nil.
-- Invariant: the data of a deleted job is not created again.

local origin_id, call_key, record_json = unpack(ARGV)
if call('EXISTS', PREFIX .. JOB_DATA_PREFIX .. origin_id) == 1 then
  store_call_record(origin_id, call_key, record_json)
end
return nil
