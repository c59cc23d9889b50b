"""Redis I/O. The key layout is documented at the top of lua/lib/prelude.lua."""
