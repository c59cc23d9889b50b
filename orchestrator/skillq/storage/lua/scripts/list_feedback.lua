-- Read a project's labelled requests.
--
-- ARGV: project.
-- Returns each as JSON, in no particular order.
return call('HVALS', PREFIX .. FEEDBACK_PREFIX .. ARGV[1])
