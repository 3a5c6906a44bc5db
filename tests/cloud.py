"""The machines behind Ray's autoscaler in the tests: Ray's own local provider, with a quota."""

import os
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LocalCloud(FakeMultiNodeProvider):
    def create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        for _ in range(count):
            with self.lock:
                if len(self._nodes) > int(Path(os.environ["CLOUD_QUOTA_FILE"]).read_text()):  # one is the head
                    raise RuntimeError("the quota is used up")
                small = {name: amount for name, amount in resources.items() if name != "memory"}
                small["object_store_memory"] = 80_000_000
                super().create_node_with_resources_and_labels(node_config, tags, 1, small, labels)
