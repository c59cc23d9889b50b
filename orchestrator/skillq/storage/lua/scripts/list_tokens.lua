-- Return the JSON record of every token, including expired and revoked ones.

return call('HVALS', PREFIX .. 'tokens')
