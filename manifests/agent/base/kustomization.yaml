# What `flagship join --agent` prints, for those who keep it in git. Add the components that you need, your own
# agent.yaml, and the Secret flagship-agent-enrolment with the key `token`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rbac.yaml, deployment.yaml]
configMapGenerator:
  - name: flagship-agent
    namespace: flagship-system
    files: [agent.yaml]
