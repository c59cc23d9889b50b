-- Returns "PROJECT NAME" for each skill that has an active tuning experiment.
return call('SMEMBERS', PREFIX .. 'tuning')
