"""libfaketime makes Python's `time.sleep` fail, so processes under it sleep another way."""

import select
import time

time.sleep = lambda seconds: select.select([], [], [], seconds) and None
