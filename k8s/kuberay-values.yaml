# Helm values for the KubeRay operator.
env:
  # A RayJob whose head is away for longer fails, and is not retried. The default of 300 s is less than a head may
  # take to save, or to find another node.
  - {name: RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS, value: "86400"}
