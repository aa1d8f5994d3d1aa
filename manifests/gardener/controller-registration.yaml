# For the garden. scripts/package.sh adds the chart at the end; see docs/modules/gardener.md.
apiVersion: core.gardener.cloud/v1beta1
kind: ControllerRegistration
metadata:
  name: flagship
  annotations: {security.gardener.cloud/pod-security-enforce: restricted}
spec:
  resources:
    - kind: Extension
      type: shoot-fleet-agent
      autoEnable: [shoot]
      clusterCompatibility: [shoot]
      workerlessSupported: true
  deployment:
    # On demand, it would go with a seed's last shoot, and its CAs and any unfinished removal with it.
    policy: Always
    deploymentRefs: [{name: flagship}]
---
apiVersion: core.gardener.cloud/v1
kind: ControllerDeployment
metadata:
  name: flagship
helm:
  values:
    config:
      gardener: {enabled: true}
