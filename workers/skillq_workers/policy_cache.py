"""A worker's copy of the cluster policy. Each claim carries the policy's version, so no job runs under a stale copy."""

from skillq import policy
from skillq.config import Config
from skillq.log_formatting import log_event
from skillq.policy import ClusterPolicy
from skillq.storage.operations import Operation

_LOCAL_DEFAULTS = {"unserved_s": 5}
"""In local mode no other worker will start, so a job that this worker cannot run fails soon."""


class PolicyCache:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.current = ClusterPolicy()

    def store_stated_settings(self, is_local: bool) -> Operation[None]:
        """Store the policy settings that skillq.toml states. Other stored settings are kept, unless `is_local`."""
        stated_settings = self._config.get_stated_policy()
        if is_local:
            self.current = yield from policy.set_policy(_LOCAL_DEFAULTS | stated_settings, "replace")
            return
        self.current = yield from policy.set_policy(stated_settings)
        if unstated_names := sorted(self.current.settings.keys() - stated_settings.keys()):
            log_event("stored_policy", settings=" ".join(unstated_names))

    def reload_policy(self) -> Operation[None]:
        """Read the policy from Redis. If Redis has lost its data, restore the policy from this copy."""
        stored_policy = yield from policy.get_policy()
        if stored_policy.id != self.current.id:
            stored_policy = yield from policy.set_policy(self.current.settings, "restore")
        self.current = stored_policy
